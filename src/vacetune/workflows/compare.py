"""`vacetune compare`, which ranks finished runs by their loss on the same held-out clips, at the same noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from natsort import natsorted

from vacetune import console
from vacetune.config.schema import RunConfig
from vacetune.data.control import Gray
from vacetune.data.sources.base import KEYS_OF_PREPROCESSING
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.evaluation.cases import validation_cases
from vacetune.evaluation.metrics import intervals
from vacetune.evaluation.overlap import count_trained_on
from vacetune.evaluation.score_sets import set_id
from vacetune.notices import listed
from vacetune.pages import write_report
from vacetune.runs.folder import RunFolder
from vacetune.storage.files import write_json
from vacetune.storage.memo import Memo
from vacetune.workflows.common.hardware import join_ranks
from vacetune.workflows.common.inference import ClipChoice, Inference
from vacetune.workflows.common.pretrained import explain_out_of_memory
from vacetune.workflows.common.scanning import no_masks, scan_dataset
from vacetune.workflows.common.trained_run import TrainedExperts, TrainedRun

COMPARISON_VERSION = 1


@dataclass(frozen=True)
class Entry:
    """One run's result in a comparison: its loss on each clip."""

    path: Path
    step: int
    losses: dict[str, float]  # by clip id
    score_set: int  # identifies the recipes and noise levels; losses compare only if it is equal
    trained_on: int  # how many of the clips the run was trained on

    @property
    def loss(self) -> float:
        """The mean loss over the clips. A NaN mean becomes infinity, so that such a run is ranked last."""
        mean = sum(self.losses.values()) / len(self.losses)
        return mean if math.isfinite(mean) else math.inf


def compare(paths: Sequence[Path], output_dir: Path, limit: int | None = None) -> dict[str, Any]:
    """Writes `comparison.json` and a page into `output_dir`, and returns the file's contents.

    The clips are those held out by the first run that held any out (the judge), and they are cut as that run cut them.
    `limit` is the most clips to score. Every rank must call it.
    """
    paths = [run for path in paths for run in _runs_in(path)]
    if len(paths) < 2:
        raise UserError(
            "`compare` needs two runs or more, as in runs=[outputs/first,outputs/second], or a sweep's folder."
        )
    runs = [TrainedRun.at(path) for path in paths]
    judge = next((run for run in runs if run.record.data.held_out), None)
    if judge is None:
        raise UserError("None of these runs held a clip out, so there is nothing to compare them on.")
    choice = ClipChoice(limit=limit, ids=tuple(judge.record.data.held_out))
    entries: list[Entry] = []
    for path, run in zip(paths, runs, strict=True):
        entries.append(_scored(path, run, _config_for(run, judge), choice, output_dir))
        if entries[-1].score_set != entries[0].score_set:
            raise UserError(f"{path} and {paths[0]} differ in size or in noise levels, so their losses don't compare.")
    comparison = _ranked(entries)
    ranks = join_ranks(_config_for(judge, judge))
    ranks.run_on_first(lambda: _write(output_dir, comparison))
    return comparison


def _config_for(run: TrainedRun, judge: TrainedRun) -> RunConfig:
    """Returns a config with the run's own model and conditioning, and the judge's data, frames and noise levels."""
    own, common = run.record.config, judge.record.config
    data = common["data"] | {key: own["data"][key] for key in KEYS_OF_PREPROCESSING if key != "grid"}
    own = own | {"data": data, "trainer": own["trainer"] | {"sequence_parallel": 1}}
    return RunConfig.from_tree(own | {key: common[key] for key in ("frames", "validation", "seed")})


def _scored(path: Path, run: TrainedRun, config: RunConfig, choice: ClipChoice, output_dir: Path) -> Entry:
    """Loads one run and returns its loss on each chosen clip. It warns if the run was trained on any of them."""
    console.say(f"Scoring {path}")
    with explain_out_of_memory():
        inference = Inference.open(config, TrainedExperts(run), output_dir, choice, needs_target=True)
        clips, scorer = inference.clips, inference.pretrained.scorer
        cases = validation_cases(inference.inputs.dataset, clips, donors=())
        recipes = [case.recipe for case in cases]
        inference.pretrained.fill_cache(recipes, [clip.caption for clip in clips])
        scores = scorer.losses(inference.denoisers().load(scorer.model), cases, with_gains=False)
    if seen := inference.pretrained.ranks.run_on_first(lambda: _count_trained_on(path, run, inference)):
        console.warn(f"{path} was trained on {seen} of these {len(clips)} clips, so its loss is too good.")
    losses = {id: each["loss"] for id, each in scores.items()}
    return Entry(path, run.step, losses, set_id(recipes, scorer.timestep_indices), seen)


def _count_trained_on(path: Path, run: TrainedRun, inference: Inference) -> int:
    """Returns how many of the chosen clips the run was trained on, going by their frames.

    If its own data is gone, it goes by the digests in its record, which change with a clip's caption or files.
    """
    data, inputs = run.record.data, inference.inputs
    trained_ids = data.clips.keys() - set(data.held_out)
    digests, recorded = inputs.summary(run.record).clips, {data.clips[id] for id in trained_ids}
    by_record = sum(digests[clip.id] in recorded for clip in inference.clips)
    own = RunConfig.from_tree(run.record.config)
    own = own.replace(cache=inputs.config.cache, control=Gray())  # which reads only the targets
    try:
        results = scan_dataset(own.data, own, Ranks(), masks=no_masks).results
    except UserError:
        results = []
    trained = [clip for result in results for clip in result.clips if clip.id in trained_ids]
    if len(trained) < len(trained_ids) and by_record < len(inference.clips):
        console.warn(f"Not all the data of {path} is at {own.data.root}, so it may have seen more of these clips.")
    return max(by_record, count_trained_on(inference.clips, inputs.config.data, trained, own.data, Memo(own.cache.dir)))


def _runs_in(path: Path) -> list[Path]:
    """Returns the finished runs of a sweep's folder, or else just the path. A sweep over two experts is one run."""
    jobs = [] if RunFolder(path).has_record else RunFolder.jobs_in(path)
    records = {job.path: job.read_record() for job in jobs}
    if not jobs or sorted(str(record.expert) for record in records.values()) == ["high", "low"]:
        return [path]
    if unfinished := [job.name for job, record in records.items() if not record.result]:
        console.warn(f"These runs of {path} have not finished, and are left out: {listed(unfinished)}.")
    return natsorted(job for job, record in records.items() if record.result)


def _ranked(entries: Sequence[Entry]) -> dict[str, Any]:
    """Returns the contents of `comparison.json`, with the lowest loss first."""
    ranked = sorted(entries, key=lambda entry: entry.loss)
    return {"format_version": COMPARISON_VERSION, "runs": [_compared_with_best(entry, ranked[0]) for entry in ranked]}


def _compared_with_best(entry: Entry, best: Entry) -> dict[str, Any]:
    """Returns one run's entry in `comparison.json`, with a 95% interval for how far its loss is above the best.

    The interval is of the differences clip by clip, which cancels out how hard each clip is.
    """
    is_finite = math.isfinite(entry.loss)
    differences = [{"loss": loss - best.losses[id]} for id, loss in entry.losses.items()]
    return {
        "run": str(entry.path),
        "step": entry.step,
        "loss": entry.loss if is_finite else None,
        "above_best": intervals(differences)["loss"] if is_finite and entry is not best else None,
        "trained_on": entry.trained_on,
        "clips": {id: loss if math.isfinite(loss) else None for id, loss in entry.losses.items()},
    }


def _write(folder: Path, comparison: dict[str, Any]) -> None:
    """Writes `comparison.json` and its page, and prints the table."""
    write_json(folder / "comparison.json", comparison)
    header = ["loss", "above the best, 95% interval", "trained on", "run"]
    rows = [
        (
            "not finite" if run["loss"] is None else f"{run['loss']:.5f}",
            " to ".join(f"{end:+.3g}" for end in run["above_best"] or ()),
            f"{run['trained_on']} of {len(run['clips'])} clips",
            run["run"],
        )
        for run in comparison["runs"]
    ]
    runs = comparison["runs"]
    report = write_report(folder, "compare.html", title="vacetune comparison", header=header, rows=rows, runs=runs)
    console.table(header, rows)
    console.say(f"Wrote {folder / 'comparison.json'}\nReport: {report}")
