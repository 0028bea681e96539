"""This rank's micro-batches for each step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from vacetune.cache.encodings import Encodings
from vacetune.data.plan import Plan
from vacetune.data.types import Plates
from vacetune.distributed.ranks import Ranks
from vacetune.randomness import generator
from vacetune.threads import ahead
from vacetune.training.settings import Trainer
from vacetune.training.uploads import Upload
from vacetune.wan.batch import Batch, Latents, Sample
from vacetune.wan.memory import tokens_of
from vacetune.wan.settings import Objective

_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class StepInputs:
    uploads: list[Upload]  # this rank's micro-batches
    clip_ids: list[str]  # of the global batch
    tokens: int  # of the global batch


@dataclass(frozen=True)
class Loader:
    plan: Plan
    encodings: Encodings
    trainer: Trainer
    objective: Objective
    levels: range
    ranks: Ranks

    def after(self, step: int) -> Iterator[StepInputs]:
        return (
            finish() for finish in ahead(self._prepare, range(step + 1, self.trainer.steps + 1), self.trainer.workers)
        )

    def level(self, step: int, slot: int) -> int:
        """Uniform over the levels. Golden-ratio strides leave no gaps in any stretch of samples, long or short."""
        if self.objective.noise_levels == "independent":
            share = generator(self.plan.seed, "level", step, slot).random()
        else:
            share = (generator(self.plan.seed, "level").random() + (step * self.plan.batch_size + slot) * _GOLDEN) % 1
        return self.levels[int(share * len(self.levels))]

    def _prepare(self, step: int) -> Callable[[], StepInputs]:
        draws = self.plan.draws(step)
        slots = self.ranks.even_share(range(len(draws)))
        own = len(self.ranks.share(draws))
        fetched = [self.encodings.fetch(draws[slot].recipe) for slot in slots]

        @cache
        def finish() -> StepInputs:
            samples = []
            for place, slot in enumerate(slots):
                draw = draws[slot]
                latents = Latents(**self.encodings.parts(draw.recipe, fetched[place]))
                samples.append(
                    Sample(
                        latents if draw.uses_references else latents.without_references(),
                        self.encodings.caption(draw.caption),
                        self.level(step, slot),
                        (self.plan.seed, "noise", step, slot),
                        # Ranks are averaged. A slot that only evens out their work counts for nothing.
                        share=self.ranks.count / len(draws) * (place < own),
                    )
                )
            size = self.trainer.micro_batch_size
            batches = [
                Batch.of(samples[at : at + size], self.objective.foreground_weight)
                for at in range(0, len(samples), size)
            ]
            tokens = tokens_of(draws[0].recipe.shape._replace(references=samples[0].latents.reference_count)) * len(
                draws
            )
            uploads = [Upload(batch, self.ranks.device) for batch in batches]
            uploads[0].start()
            return StepInputs(uploads, [draw.recipe.clip.id for draw in draws], tokens)

        # Plates still need the VAE, which must wait for its turn on the device.
        if not any(isinstance(each, Plates) for each in fetched):
            finish()
        return finish
