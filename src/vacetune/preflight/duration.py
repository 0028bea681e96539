"""From the seconds that single pieces of work took to the hours of a whole run."""

from collections.abc import Mapping, Sequence

from vacetune.config.schema import RunConfig
from vacetune.evaluation.cases import ValidationCase


def step_seconds(config: RunConfig, seconds: Mapping[str, float], own_samples: int, mean_cost: float) -> float:
    """`seconds` is as in the report. `mean_cost` is an average sample's share of the micro-batch that was timed."""
    return own_samples * (mean_cost * seconds["training pass"] + _encoding_at_each_use(config, seconds))


def validation_seconds(
    config: RunConfig, seconds: Mapping[str, float], cases: Sequence[ValidationCase], replicas: int, mean_cost: float
) -> float:
    """Of all the run's validations together."""
    validation, last_step = config.validation, config.trainer.steps

    def on_each_rank(count: int) -> int:
        return -(-count // replicas)

    forward = mean_cost * seconds["validation pass"]
    scoring = validation.levels * forward + _encoding_at_each_use(config, seconds)
    sample = config.sampling.passes * forward + seconds.get("decoding a sample", 0)
    plain = on_each_rank(sum(1 + len(case.other_tasks) for case in cases)) * scoring
    thorough = on_each_rank(sum(len(case.recipes) for case in cases)) * scoring
    thorough += on_each_rank(len(cases[: validation.samples])) * sample
    due = [step for step in range(last_step + 1) if validation.is_due(step, last_step)]
    return sum(thorough if validation.is_thorough(step, last_step) else plain for step in due)


def _encoding_at_each_use(config: RunConfig, seconds: Mapping[str, float]) -> float:
    return 0 if config.cache.enabled else seconds["encoding a clip"]
