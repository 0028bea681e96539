"""`vacetune evaluate`"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vacetune import console
from vacetune.config.schema import Job
from vacetune.evaluation.cases import Probe, probes_for
from vacetune.evaluation.metrics import Scores, intervals, means
from vacetune.evaluation.report import write_run_report
from vacetune.runs.metrics_file import MetricsFile
from vacetune.storage.files import write_json
from vacetune.wan.denoiser import Denoiser
from vacetune.wan.settings import Model
from vacetune.workflows.hardware import join_ranks
from vacetune.workflows.inputs import open_inputs
from vacetune.workflows.pretrained import BaseModel, advice_on_memory
from vacetune.workflows.trained_run import (
    Trained,
    chosen_clips,
    denoisers,
    inference_kernels,
    inference_settings,
    require_base,
    trained_experts,
)

EVALUATION_VERSION = 1


def run(job: Job) -> None:
    experts = trained_experts(job)
    lead = next(iter(experts.values()))
    settings = inference_settings(job, lead)
    ranks = join_ranks(settings)
    inputs = open_inputs(settings, ranks)
    clips, kind = chosen_clips(job, lead, inputs)
    donors = list({clip.id: clip for clip in clips + inputs.clips}.values())
    probes = probes_for(inputs.dataset, clips, donors)
    with advice_on_memory():
        base = BaseModel.open(settings, ranks, inputs.dataset, job.folder)
        require_base(base.digests, lead)
        kernels = inference_kernels(base, [probe.recipe for probe in probes])
        captions = [text for clip in clips for text in (clip.caption, *settings.sampling.captions(clip.caption))]
        base.fill([recipe for probe in probes for recipe in probe.recipes], captions)
        before = _scores(base, denoisers(base, {}, kernels), probes, job.folder / "samples" / "base")
        after = _scores(base, denoisers(base, experts, kernels), probes, job.folder / "samples" / "adapter")
    evaluation = _compared(before, after) | {"run": str(lead.folder), "step": lead.step, "scored_on": kind}
    ranks.first(lambda: _write(job.folder, evaluation, lead))


def _scores(
    base: BaseModel, denoiser_of: Callable[[Model], Denoiser], probes: Sequence[Probe], folder: Path
) -> dict[str, Scores]:
    console.say(f"Scoring the {folder.name} model on {console.counted(len(probes), 'clip')}")
    losses = base.scorer.losses(denoiser_of(base.run.model), probes, with_gains=True)
    samples = base.scorer.samples(denoiser_of, [probe.recipe for probe in probes], folder)
    return {id: losses[id] | samples[id] for id in losses}


def _compared(before: dict[str, Scores], after: dict[str, Scores]) -> dict[str, Any]:
    changes = [{name: after[id][name] - value for name, value in scores.items()} for id, scores in before.items()]
    return {
        "format_version": EVALUATION_VERSION,
        "base": means(before.values()),
        "adapter": means(after.values()),
        "intervals": {
            "base": intervals(before.values()),
            "adapter": intervals(after.values()),
            "change": intervals(changes),
        },
        "clips": {id: {"base": before[id], "adapter": after[id]} for id in before},
    }


def _write(folder: Path, evaluation: dict[str, Any], lead: Trained) -> None:
    write_json(folder / "evaluation.json", evaluation)
    clips = console.counted(len(evaluation["clips"]), f"{evaluation['scored_on']} clip")
    summary = f"{lead.folder} at step {lead.step}, on {clips}."
    report = write_run_report(folder, summary, MetricsFile(lead.folder).rows(), lead.record.config, evaluation)
    rows = [
        (
            name,
            f"{value:.4g}",
            f"{evaluation['adapter'][name]:.4g}",
            " to ".join(f"{end:+.3g}" for end in evaluation["intervals"]["change"][name] or ()),
        )
        for name, value in evaluation["base"].items()
    ]
    console.table(["score", "base", "adapter", "change, 95% interval"], rows)
    console.say(f"Wrote {folder / 'evaluation.json'}\nReport: {report}")
