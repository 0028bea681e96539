"""The training loop."""

import time

from vacetune.console import progress
from vacetune.evaluation.validator import Validator
from vacetune.training.checkpoint_policy import CheckpointManager
from vacetune.training.loader import Loader
from vacetune.training.state import TrainState
from vacetune.training.step import performance, train_step
from vacetune.training.stop import StopSignals
from vacetune.training.tracker import Tracker
from vacetune.training.uploads import one_ahead


def train(
    state: TrainState, loader: Loader, validator: Validator, checkpoints: CheckpointManager, tracker: Tracker
) -> None:
    """Collective. Train from `state.step` to the last step, and validate, save and log on the way."""
    last_step, log_every = loader.trainer.steps, loader.trainer.log_every

    def validate_if_due() -> None:
        if validator.is_due(state.step) and state.step not in tracker.validated:
            with state.as_exported():
                scores, videos = validator.run(state.step)
            checkpoints.save_if_best(state, scores)
            tracker.log(state.step, scores, videos)

    with StopSignals(state.ranks) as stop, progress("Training", last_step, state.step) as advance:
        validate_if_due()
        started = time.perf_counter()
        for inputs in loader.after(state.step):
            row = train_step(state, one_ahead(inputs.uploads), inputs.clip_ids)
            if state.step % log_every == 0 or state.step == last_step:
                tracker.log(
                    state.step, row | inputs.source_counts | performance(started, inputs.tokens, state.ranks.device)
                )
            # Saving comes before validation, which can outlast the grace period of a preemption.
            if (signal := stop.requested()) or checkpoints.is_due(state.step):
                tracker.flush()
                checkpoints.save(state)
            if signal:
                stop.obey(signal, state.step)
            validate_if_due()
            advance(_note(row["train/loss"], tracker.latest.get("val/loss")))
            started = time.perf_counter()


def _note(loss: float, held_out: float | None) -> str:
    return f"loss {loss:.4f}" + (f"  held-out {held_out:.4f}" if held_out else "")
