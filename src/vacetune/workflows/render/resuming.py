"""Decides which of the videos that a folder already holds are still those of the job's footage."""

from collections.abc import Sequence

from vacetune.console import counted, warn
from vacetune.data.lerobot.streams import places_in
from vacetune.data.sources.lerobot import LeRobot
from vacetune.data.types import Clip
from vacetune.data.whole_clips import WholeClip, whole_clips
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.notices import gathering, listed
from vacetune.rendering.folder import ManifestRow
from vacetune.workflows.common.scanning import no_masks, scan_dataset
from vacetune.workflows.render.plan import RenderPlan


def rows_to_keep(plan: RenderPlan) -> list[ManifestRow]:
    """Returns the rows of the folder's videos that are complete and need not be made again, and rewrites the manifest.

    Raises a UserError if the folder holds videos that were made from other footage. One rank calls it.
    """
    folder, footage = plan.folder, {each.whole.id: each.whole for each in plan.footage}
    folder.remove_unfinished()
    rows = plan.destination.intact(folder.rows())
    # A look that the job lacks may keep something, which leaves its digest unknown.
    digests = {video.key: video.source_digest for video in plan.videos}
    stale = [row for row in rows if digests.get((row.clip, row.look)) not in (None, row.source_digest)]
    as_first_read = _as_first_read(plan) if any(row.read_by_earlier_rules for row in stale) else {}
    renewed, misread, deleted, changed = {}, [], list[ManifestRow](), list[ManifestRow]()
    for row in stale:
        before = as_first_read.get(row.clip) if row.read_by_earlier_rules else None
        if before and before.digest == row.source_digest and _is_read_alike(plan, before, footage[row.clip]):
            update = {"source_digest": footage[row.clip].digest, "read_by_earlier_rules": False}
            renewed[row.key] = row.model_copy(update=update)
        elif before and before.digest == row.source_digest:
            misread.append(row)
        else:
            (changed if (folder.path / row.path).exists() else deleted).append(row)
    # Deleting a video's last attempt stands for its earlier ones too.
    redone = {row.key[:3] for row in deleted}
    deleted += [row for row in changed if row.key[:3] in redone]
    changed = [row for row in changed if row.key[:3] not in redone]
    if changed:
        raise UserError(
            f"{folder.path} holds videos that were made from other footage or captions: "
            f"{listed(sorted({row.clip for row in changed}))}. To have them made again, delete "
            f"{listed(sorted({row.path for row in changed}))}. Or choose another `out`."
            + " Other masks count as other footage."
            * any(video.kept for video in plan.videos)
        )
    if misread:
        warn(
            f"An earlier release made {counted(len(misread), 'video')} from other frames or tasks than lerobot gives "
            f"their rows, so they are made again: {listed(sorted({row.clip for row in misread}))}."
        )
    gone = {row.key for row in (*misread, *deleted)}
    kept = [renewed.get(row.key, row) for row in rows if row.key not in gone]
    episodes = {id: whole.first.episode for id, whole in footage.items()}
    kept = [row.model_copy(update={"episode": episodes.get(row.clip, row.episode)}) for row in kept]
    folder.rewrite(kept)
    plan.destination.withdraw([*misread, *deleted])
    return kept


def _as_first_read(plan: RenderPlan) -> dict[str, WholeClip]:
    """Returns the footage, by id, as the first release of `render` read it for this run."""
    record = plan.experts.primary.record if plan.experts else None
    rules = min(2, record.config["data"].get("reading_rules") or 2) if record and not record.is_of_a_file else 2
    source = plan.config.data.under_rules(rules)
    with gathering():
        results = scan_dataset(
            source, plan.config, Ranks(), needs_target=False, with_faults=True, masks=no_masks
        ).results
        return {whole.id: whole for whole in whole_clips([clip for each in results for clip in each.clips])}


def _is_read_alike(plan: RenderPlan, before: WholeClip, now: WholeClip) -> bool:
    """Returns whether two readings of the same files give the same frames and caption."""

    def frames_of(clips: Sequence[Clip]) -> list[object]:
        return [(x.camera, layer, places_in(location)) for x in clips for layer, location in x.details.items()]

    if not isinstance(plan.inputs.dataset.source_of(now.first), LeRobot):
        return True
    old, new = (each.first.tiles or [each.first] for each in (before, now))
    return before.first.caption == now.first.caption and frames_of(old) == frames_of(new)
