"""`vacetune cache`, and the same pass at the start of training."""

from collections.abc import Sequence

from vacetune.config.schema import Job
from vacetune.data.plan import Plan
from vacetune.errors import UserError
from vacetune.evaluation.cases import Probe
from vacetune.wan.folder import ModelFolder
from vacetune.workflows.hardware import join_ranks
from vacetune.workflows.inputs import open_inputs
from vacetune.workflows.pretrained import BaseModel, advice_on_memory


def run(job: Job) -> None:
    if not job.run.cache.enabled:
        raise UserError("cache.enabled is false, so there is nothing to fill. Remove that override.")
    ModelFolder.on_disk(job.run.model)
    ranks = join_ranks(job.run)
    ranks.require_shared(job.run.cache.dir, "cache.dir")
    inputs = open_inputs(job.run, ranks)
    settings = job.run.with_batch_for(ranks.count)
    inputs.announce(validates=False)
    with advice_on_memory():
        base = BaseModel.open(settings, ranks, inputs.dataset, job.folder)
        fill_for_training(base, inputs.plan(settings), inputs.probes(settings), after_step=0)


def fill_for_training(base: BaseModel, plan: Plan, probes: Sequence[Probe], after_step: int) -> None:
    """Just what the remaining steps and validation will ask for."""
    run = base.run
    recipes = plan.recipes(range(after_step + 1, run.trainer.steps + 1)) + [
        each for probe in probes for each in probe.recipes
    ]
    prompts = [
        text for probe in probes[: run.validation.samples] for text in run.sampling.captions(probe.recipe.caption)
    ]
    base.fill(recipes, ["", *prompts, *(recipe.caption for recipe in recipes)])
