"""Finds the masks for the looks that keep something, and checks them before anything is rendered."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from vacetune.config.schema import RunConfig
from vacetune.console import warn
from vacetune.data.sources.base import Source
from vacetune.data.sources.typed_paths import plain_name
from vacetune.data.types import Clip
from vacetune.data.whole_clips import WholeClip
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.masks.objects import FOREGROUND, Objects
from vacetune.notices import listed
from vacetune.rendering.footage import Footage, Video
from vacetune.rendering.keeping import Kept
from vacetune.rendering.looks import Look
from vacetune.rendering.pasting import camera_moves
from vacetune.storage.memo import Memo
from vacetune.threads import cores, prefetch_map
from vacetune.workflows.common.masks import scan_with_masks

_HOW_TO_GET_MASKS = "Mark them with `vacetune masks` and set data.objects, or for LeRobot set data.mask_features."


def with_keep_settled(looks: Sequence[Look], config: RunConfig) -> list[Look]:
    """Returns the looks with `render.keep` filled in, and what they keep as ids or `FOREGROUND`, or else None."""
    settled = [replace(look, keep=(config.render.keep if look.keep is None else look.keep) or None) for look in looks]
    if bare := [look.name for look in settled if look.background and not look.keep]:
        raise UserError(f"The look {bare[0]} has a background and keeps nothing. Add `keep: foreground` to it.")
    ids = _ids_by_name(config.data) if any(look.keep for look in settled) else {}
    return [
        replace(look, keep=tuple(sorted({_id_of(name, ids, look) for name in look.keep}))) if look.keep else look
        for look in settled
    ]


def _ids_by_name(source: Source) -> dict[str, set[int]]:
    """Returns the ids of each marked object. In a mix, a name may have another in each member."""
    found: dict[str, set[int]] = {}
    for path in filter(None, (member.objects for member in source.members.values())):
        for name, id in Objects.read(path).ids.items():
            found.setdefault(plain_name(name), set()).add(id)
    return found


def _id_of(typed: str, ids: Mapping[str, set[int]], look: Look) -> str:
    name = plain_name(typed.strip())
    if name == FOREGROUND or (name.isdecimal() and 0 < int(name) < 256):
        return name.lstrip("0")
    if len(ids.get(name, ())) > 1:
        raise UserError(f"{typed} has different ids in the objects files of the mix. List the objects in one order.")
    if name not in ids:
        meant = get_close_matches(name, [*ids, FOREGROUND], 1)
        advice = f"Did you mean {meant[0]}?" if meant else f"It has: {', '.join(ids)}." if ids else _HOW_TO_GET_MASKS
        raise UserError(f"The look {look.name} keeps {typed}, which is no object of data.objects. {advice}")
    return str(*ids[name])


def videos_without_masks(footage: Sequence[Footage], looks: Sequence[Look], seed: int) -> list[Video]:
    """Returns every clip in every look. A clip's looks are adjacent, so that they reuse its plates and latents."""
    return [Video(each, look.for_episode(each.whole.first.episode, seed)) for each in footage for look in looks]


def videos_of(footage: Sequence[Footage], looks: Sequence[Look], config: RunConfig, ranks: Ranks) -> list[Video]:
    """Returns every clip in every look, with what it keeps. Every rank must call it.

    A clip of which a look would keep nothing is a fault, and `data.on_error=skip` leaves its episode out of that look.
    """
    videos = videos_without_masks(footage, looks, config.sampling.seed)
    if not (keeping := [look for look in looks if look.keep]):
        return videos
    masked, dataset = _with_masks(footage, keeping, config, ranks), footage[0].dataset
    videos = [x._replace(kept=Kept(dataset, masked[x.key[0]], x.look.keep)) if x.look.keep else x for x in videos]
    memo, distinct = Memo(config.cache.dir), {_kind(video): video for video in videos if video.kept}
    own = ranks.shard(list(distinct.values()))
    shards = ranks.run_on_all(lambda: list(prefetch_map(lambda x: (_kind(x), _examined(x, memo)), own, cores())))
    found = dict(pair for shard in shards for pair in shard)
    if moving := list(dict.fromkeys(id for _, ids in found.values() for id in ids)):
        warn(f"The camera moves in {listed(moving)}, where a pasted background will stand still. Use a generated look.")
    empty = {(x.episode, x.look.name): ids for x in videos if x.kept and (ids := found[_kind(x)][0])}
    left = [video for video in videos if (video.episode, video.look.name) not in empty]
    faults = [
        f"{listed(ids)} has an empty mask throughout for what the look {look} keeps."
        for (_, look), ids in empty.items()
    ]
    if faults and (config.data.on_error == "fail" or not left):
        advice = "Look at the masks with `vacetune masks`, or go on without those with data.on_error=skip."
        raise UserError("\n".join([*faults[:20], advice]))
    if faults:
        warn("\n".join([f"data.on_error=skip leaves {len(faults)} renders out:", *faults[:20]]))
    return left


def _kind(video: Video) -> tuple[str, tuple[str, ...] | None, bool]:
    """Returns all that decides what `_examined` finds."""
    return video.footage.whole.id, video.look.keep, bool(video.look.background)


def _with_masks(
    footage: Sequence[Footage], looks: Sequence[Look], config: RunConfig, ranks: Ranks
) -> dict[str, WholeClip]:
    """Returns the same footage, by id, as clips that have masks. Raises a UserError if one has none."""
    pieces = [clip for each in footage for clip, _ in each.whole.pieces]
    if blind := [clip.id for clip in pieces if "target" not in clip.layers]:
        raise UserError(
            f"The look {looks[0].name} keeps pixels of the source, but {listed(blind)} has no target video."
        )
    by_id = next((look for look in looks if look.keep != (FOREGROUND,)), None)
    results = scan_with_masks(config, ranks, list({clip.episode: 0 for clip in pieces}), bool(by_id)).results
    clips: dict[str, Clip] = {clip.id: clip for result in results for clip in result.clips}
    needed = {"seg"} if by_id else {"seg", "fg_mask"}
    if lacking := [clip.id for clip in pieces if clip.id not in clips or not clips[clip.id].layers & needed]:
        faults = [fault for result in results if result.entry in lacking for fault in result.faults]
        what = "objects by id" if by_id else "the foreground"
        problem = f"The look {(by_id or looks[0]).name} keeps {what}, and {listed(lacking)} has no such masks."
        raise UserError("\n".join([*faults[:20], f"{problem} {_HOW_TO_GET_MASKS}"]))
    return {
        each.whole.id: WholeClip(each.whole.id, tuple((clips[clip.id], frames) for clip, frames in each.whole.pieces))
        for each in footage
    }


def _examined(video: Video, memo: Memo) -> tuple[list[str], list[str]]:
    """Returns the ids of the video's cameras of which nothing is kept, and of those that move behind a background."""
    kept, ids = video.kept, [output.id for output in video.footage.outputs]
    assert kept

    def measured() -> list[list[bool]]:
        return [
            [
                not any(mask.any() for mask in kept.masks(camera)),
                bool(video.look.background) and camera_moves(kept, camera),
            ]
            for camera in range(kept.cameras)
        ]

    found = memo.recall(["kept", kept.whole.digest, *_kind(video)[1:]], [], measured)
    empty, moving = ([id for id, flags in zip(ids, found, strict=True) if flags[kind]] for kind in (0, 1))
    return empty, moving
