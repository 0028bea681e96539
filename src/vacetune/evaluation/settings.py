"""The `validation` section of the config."""

from pydantic import NonNegativeInt, PositiveInt

from vacetune.settings import Settings


class ValidationConfig(Settings):
    """The settings for how often training is validated, and on how many clips, noise levels and samples."""

    every: NonNegativeInt
    clips: PositiveInt | None
    levels: PositiveInt
    samples: NonNegativeInt
    sample_every: PositiveInt | None
    control_gain: bool

    def is_due(self, step: int, last_step: int) -> bool:
        return bool(self.every) and (step % self.every == 0 or self.is_thorough(step, last_step))

    def is_thorough(self, step: int, last_step: int) -> bool:
        """Returns whether this step's validation includes samples and control gain.

        They cost far more than the loss.
        """
        return step == last_step or step % (self.sample_every or self.every) == 0
