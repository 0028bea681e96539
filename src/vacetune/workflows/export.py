"""`vacetune export`"""

import json
from pathlib import Path

from vacetune.config.schema import Job, Run
from vacetune.console import say
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.evaluation.report import first_and_last
from vacetune.pages import render
from vacetune.runs.metrics_file import MetricsFile
from vacetune.storage.files import write_text
from vacetune.storage.memo import Memo
from vacetune.storage.migrations import ADAPTER_VERSION
from vacetune.wan.export import export_adapter, export_merged, export_single_file
from vacetune.workflows.pretrained import model_folder
from vacetune.workflows.results import provenance, scored_on
from vacetune.workflows.trained_run import Trained, require_base, trained_experts


def run(job: Job) -> None:
    format, out, settings = job.arguments.format, job.arguments.out, job.run
    if format is None or out is None:
        raise UserError("`export` needs a format= and an out= that are not null.")
    if (out.suffix == ".safetensors") == (format == "merged"):
        raise UserError(
            f"out={out} must be {'a folder' if format == 'merged' else 'a .safetensors file'} for format={format}."
        )
    card = out / "README.md" if format == "merged" else out.with_suffix(".md")
    if taken := [path for path in (out, card) if path.exists() and not (path.is_dir() and not any(path.iterdir()))]:
        raise UserError(f"{taken[0]} already exists, and nothing is overwritten. Delete it, or choose another `out`.")
    experts = trained_experts(job)
    lead = next(iter(experts.values()))
    if len(experts) > 1 and format != "merged":
        raise UserError(f"Each expert is a file of its own. Export one run at a time, such as run={lead.folder}.")
    metadata = {
        "vacetune": json.dumps(
            {"format_version": ADAPTER_VERSION, **provenance(lead.record, lead.step)}, sort_keys=True
        )
    }

    if format == "merged" or (format == "comfyui" and not lead.learned.layers):
        folder = model_folder(settings, Ranks())
        require_base(folder.digests(Memo(settings.cache.dir)), lead)
        if format == "merged":
            models = [(model, experts.get(getattr(model, "expert", None))) for model in settings.model.experts]
            export_merged([(model, trained.learned) for model, trained in models if trained], folder, out)
        else:
            export_single_file(lead.learned, folder, settings.model, out, metadata)
    else:
        export_adapter(lead.learned, format, out, metadata)
    write_text(card, _card(settings, lead, format, out))
    say(f"Wrote {out}\nIts model card shows how to load it: {card}")


def _card(run: Run, trained: Trained, format: str, out: Path) -> str:
    rows = [row for row in MetricsFile(trained.folder).rows() if row["step"] in (0, trained.step)]
    levels = f"round(id x 255 / {run.data.max_seg_id})"
    formats = {
        "composite": f"Composite: R is inverse depth (near is bright), G is {levels}, B is the normal's Z",
        "seg": f"Ids as grey, {levels}",
        "depth": "Inverse depth as grey (near is bright)",
        "normal": "Unit normals, XYZ as RGB",
    }
    return render(
        "card.md",
        base_model=run.model.repo or "vacetune's rehearsal miniature",
        model_name=run.model.name,
        expert=f", {trained.expert}-noise expert" if trained.expert else "",
        second=trained.expert == "low",
        is_lora=bool(trained.learned.layers),
        rank=trained.learned.rank,
        step=trained.step,
        control=run.control.name,
        control_format=formats.get(run.control.name) or (run.control.__doc__ or run.control.name).rstrip("."),
        sizes=trained.record.data.sizes,
        frames=run.frames.count,
        letterbox=type(run.letterbox).__name__.lower(),
        fill=run.letterbox.fill,
        scores=first_and_last([row for row in rows if "val/loss" in row])
        if sum("val/loss" in row for row in rows) == 2
        else {},
        scored_on=scored_on(trained.record),
        format=format,
        file=out.name,
    )
