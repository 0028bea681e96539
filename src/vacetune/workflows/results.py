"""What a finished run leaves in its folder, and what is said of it."""

from pathlib import Path
from typing import Any

from vacetune import console
from vacetune.config.schema import Run
from vacetune.evaluation.report import first_and_last, write_run_report
from vacetune.runs.metrics_file import MetricsFile
from vacetune.runs.record import Record, Result
from vacetune.storage.tensors import tensors_digest
from vacetune.training import checkpoint_io
from vacetune.training.checkpoint_policy import saved_in
from vacetune.wan.adapter_file import Learned


def write_results(folder: Path, run: Run, record: Record) -> Record:
    """The adapter is made from the last checkpoint, so it is just what a resumed run would hold."""
    learned = Learned.from_training(checkpoint_io.read_weights(saved_in(folder / "checkpoints")[-1]), run.adapter)
    rows, steps = MetricsFile(folder).rows(), run.trainer.steps
    loss = next((row["val/loss"] for row in rows if "val/loss" in row and row["step"] == steps), None)
    write_run_report(
        folder, f"{run.model.name}, {steps} steps. Scores are on {scored_on(record)} clips.", rows, record.config
    )
    learned.write(folder / "adapter.safetensors", provenance(record, steps))
    record.result = Result(step=steps, val_loss=loss, adapter_digest=tensors_digest(learned.tensors))
    record.write(folder)
    return record


def scored_on(record: Record) -> str:
    return "held-out" if record.data.held_out else "training"


def provenance(record: Record, step: int) -> dict[str, Any]:
    """The base model and the preprocessing, with no path, so that equal runs give equal files."""
    config = record.config
    model = {key: config["model"][key] for key in ("name", "repo", "expert", "boundary") if key in config["model"]}
    return {
        "base_model": model | {"digest": record.weights["denoiser"]},
        "preprocessing": {key: config[key] for key in ("control", "frames", "size", "letterbox")}
        | {"max_seg_id": config["data"]["max_seg_id"], "sizes": record.data.sizes},
        "step": step,
    }


def describe(folder: Path, record: Record) -> None:
    scores = first_and_last(MetricsFile(folder).rows())
    console.say(f"\nFinished {console.counted(record.config['trainer']['steps'], 'step')}.", "bold")
    if "loss" in scores:
        first, last = scores["loss"]
        console.say(f"  Loss on {scored_on(record)} clips: {first:.4f} -> {last:.4f} ({last / first - 1:+.0%})")
    if "psnr" in scores:
        console.say("  PSNR of the samples: {:.1f} -> {:.1f} dB".format(*scores["psnr"]))
    console.say(f"  Adapter: {folder / 'adapter.safetensors'}\n  Report:  {folder / 'report.html'}")
    console.say(f"Next: {console.command('sample', run=folder)}")
    console.say(f"  or: {console.command('export', run=folder, format='comfyui', out='lora.safetensors')}")
