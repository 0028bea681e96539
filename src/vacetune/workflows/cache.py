"""Fills the cache of encoded clips and captions, for `vacetune cache` or at the start of training."""

from pathlib import Path

from vacetune.config.schema import RunConfig
from vacetune.distributed.stop import deferred_stops
from vacetune.errors import UserError
from vacetune.wan.weights.folder import ModelFolder
from vacetune.workflows.common.hardware import join_ranks
from vacetune.workflows.common.inputs import Inputs, open_inputs
from vacetune.workflows.common.pretrained import Pretrained, explain_out_of_memory


def fill_cache(config: RunConfig, output_dir: Path) -> None:
    """Encodes all that a run of this config will need, so that it need not load the encoders. Every rank calls it."""
    if not config.cache.enabled:
        raise UserError("cache.enabled is false, so there is nothing to fill. Remove that override.")
    ModelFolder.on_disk(config.model)
    ranks = join_ranks(config, runs_denoiser=False)
    ranks.require_shared(config.cache.dir, "cache.dir")
    inputs = open_inputs(config, ranks)
    inputs.announce(validates=False)
    pretrained = Pretrained.open(inputs, ranks, output_dir)
    with explain_out_of_memory(), deferred_stops():
        fill_for_training(pretrained, inputs, after_step=0)


def fill_for_training(pretrained: Pretrained, inputs: Inputs, after_step: int) -> None:
    """Encodes what validation and the steps after `after_step` will ask for. Every rank must call it.

    With the cache disabled, only the captions are encoded.
    """
    config, cases = inputs.config, inputs.validation_cases
    if config.cache.enabled:
        recipes = inputs.recipes_after(after_step)
        captions = {recipe.caption for recipe in recipes}
    else:
        recipes, captions = [], inputs.plan.captions(range(after_step + 1, config.trainer.steps + 1))
        captions |= {case.recipe.caption for case in cases}
    sampled = cases[: config.validation.samples]
    prompts = [text for case in sampled for text in config.sampling.captions(case.recipe.caption)]
    # The empty caption is what caption dropout gives.
    pretrained.fill_cache(recipes, ["", *prompts, *captions])
