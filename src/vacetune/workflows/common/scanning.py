"""Turns a source's settings into checked clips, by listing, decoding, deriving layers and tiling cameras."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from vacetune.config.schema import RunConfig
from vacetune.console import warn
from vacetune.data.control import Control
from vacetune.data.grid import as_grids
from vacetune.data.scan import ScanResult, by_main_file, scan, usable_clips
from vacetune.data.sources.base import Source
from vacetune.data.split import episodes_matching
from vacetune.data.types import DEPTH_LAYERS, MASK_LAYERS, Clip, Entry
from vacetune.distributed.ranks import Ranks
from vacetune.errors import ControlMissing, Faults, UserError
from vacetune.masks.objects import Objects
from vacetune.notices import Notice, gathering, grouped, listed, notice
from vacetune.storage.memo import Memo
from vacetune.workflows.common.deriving import with_derived_layers


@dataclass(frozen=True)
class Scan:
    """The result of decoding a dataset: its clips, faults and notices."""

    members: Mapping[str, Source]  # the sources of a mix by name, or a single source under ""
    results_by_member: Mapping[str, list[ScanResult]]  # one for each entry or grid, in order
    notices: list[Notice]
    control: Control  # settled, if it was left to the data

    @property
    def results(self) -> list[ScanResult]:
        return [result for results in self.results_by_member.values() for result in results]

    def usable(self) -> tuple[list[Clip], dict[str, list[str]]]:
        """Returns the good clips, and the faults of each skipped entry. Each member's own `on_error` applies."""
        clips, faults = [], Faults()
        skipped: dict[str, list[str]] = {}
        for name, member in self.members.items():
            with faults.collect():
                own_clips, own_skipped = usable_clips(member, self.results_by_member[name])
                clips += own_clips
                skipped |= own_skipped
        faults.raise_any()
        return clips, skipped


def foreground_if_set(source: Source) -> frozenset[str]:
    """Returns the foreground mask, which training uses, if a setting gives the source one."""
    return source.mask_layers & {"fg_mask"}


def no_masks(source: Source) -> frozenset[str]:
    return frozenset()


def scan_dataset(
    source: Source,
    config: RunConfig,
    ranks: Ranks,
    needs_target: bool = True,
    refresh: bool = False,
    episodes: Sequence[str] | None = None,
    with_faults: bool = False,
    masks: Callable[[Source], frozenset[str]] = foreground_if_set,
) -> Scan:
    """Lists and decodes a source's entries, divided among the ranks. Every rank must call it.

    `needs_target` says whether each clip must have a target video. `refresh` ignores what earlier scans cached.
    `episodes` are names or patterns of the only episodes to decode, or None for all. `with_faults` says that the
    caller goes on with the good clips, whatever faults others have. `masks` gives the mask layers to read of
    each member, beside those that the control needs.
    """
    source.require_control(config.control)
    try:
        config.cache.dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cache.dir={config.cache.dir} can't be made: {error.strerror}. Set cache.dir to a writable folder."
        ) from None
    members, memo = source.members, Memo(config.cache.dir, refresh)
    entries, control, notices = ranks.run_on_first(lambda: _listing(members, config.control))
    chosen = entries if episodes is None else _of_episodes(entries, source, episodes)
    layers, results = control.layers | ({"target"} if needs_target else set()), {}
    for name, member in members.items():
        wanted, ids = layers | masks(member), {each.id for each in chosen[name]}
        objects = Objects.read(member.objects) if member.objects and wanted & MASK_LAYERS else None
        needed = ids | (objects.clip_ids if objects else set())
        found = _scanned(member, [each for each in entries[name] if each.id in needed], wanted, memo, ranks)
        if "seg" in control.layers:
            _require_small_ids(member, found, objects)
        # Nothing is derived for a run that its faults are about to stop.
        if with_faults or member.on_error == "skip" or not any(result.faults for result in found):
            found = with_derived_layers(found, ids, member, wanted, config, ranks)
        elif faulty := [result for result in found if result.faults and result.entry not in ids]:
            raise UserError("\n".join(faulty[0].faults))
        found = [result for result in found if result.entry in ids]
        found = as_grids(chosen[name], found) if member.grid else found
        results[name] = [_within(name, result) for result in found] if name else found
    notices += [each for found in results.values() for result in found for each in result.notices]
    return Scan(members, results, notices, control)


def _require_small_ids(source: Source, results: Sequence[ScanResult], objects: Objects | None) -> None:
    """Raises a UserError if the control would have to show an id above `data.max_seg_id`."""
    own = (source.largest_id(clip) for result in results for clip in result.clips)
    if (largest := len(objects.marks) if objects else max(own, default=0)) > source.max_seg_id:
        raise UserError(
            f"The masks hold id {largest}, above data.max_seg_id={source.max_seg_id}. Raise it before training."
        )


def _listing(members: Mapping[str, Source], asked: Control) -> tuple[dict[str, list[Entry]], Control, list[Notice]]:
    """Returns each member's entries, the control as settled on them, and the notices from listing them."""
    with gathering() as notices:
        try:
            entries = {name: member.entries() for name, member in members.items()}
        except UserError:
            for line in grouped(notices):  # they may say why nothing was found
                warn(line)
            raise
        has_depth = {
            " ".join(filter(None, [name, entry.camera])) or "the data": member.records_depth(entry)
            or member.depth_model
            for name, member in members.items()
            for entry in entries[name]
        }
        lacking = [name for name, has in has_depth.items() if not has]
        control = asked.for_data(has_depth=not lacking)
        if lacking and control.layers & DEPTH_LAYERS:
            problem = f"control={control.name} needs depth, and there is none for {listed(lacking)}."
            raise ControlMissing(problem, "Use control=adaptive_edges.", "estimate depth with data.depth_model")
        if control != asked and 0 < len(lacking) < len(has_depth):
            notice(f"There is no depth for {listed(lacking)}, so the control is edges. data.depth_model would add it.")
    return entries, control, notices


def _of_episodes(entries: dict[str, list[Entry]], source: Source, typed: Sequence[str]) -> dict[str, list[Entry]]:
    """Returns those of each member's entries whose episodes are among the `typed` names or patterns."""

    def full_name(member: str, entry: Entry) -> str:
        return f"{member}/{entry.episode}" if member else entry.episode

    if not typed:
        raise UserError("episodes=[] chooses nothing. Name some, as in episodes=[3,episode_00001*], or leave it out.")
    names = list(dict.fromkeys(full_name(member, entry) for member, own in entries.items() for entry in own))
    chosen = episodes_matching(names, map(source.episode_named, typed), "episodes")
    return {member: [each for each in own if full_name(member, each) in chosen] for member, own in entries.items()}


def _scanned(
    source: Source, entries: Sequence[Entry], layers: frozenset[str], memo: Memo, ranks: Ranks
) -> list[ScanResult]:
    """Scans this rank's shard of the entries, and returns all ranks' results in the order of `entries`."""
    own = [entry for group in ranks.shard(by_main_file(entries)) for entry in group]
    found = {
        result.entry: result for shard in ranks.run_on_all(lambda: scan(source, own, layers, memo)) for result in shard
    }
    return [found[entry.id] for entry in entries]


def _within(name: str, result: ScanResult) -> ScanResult:
    """Returns the result with its ids and episodes prefixed by `name`, that of its source within a mix."""

    def renamed(clip: Clip) -> Clip:
        tiles = tuple(map(renamed, clip.tiles))
        return replace(clip, id=f"{name}/{clip.id}", episode=f"{name}/{clip.episode}", source=name, tiles=tiles)

    notices = [
        each._replace(subject=f"{name}/{each.subject}") if each.subject.startswith(result.entry) else each
        for each in result.notices
    ]
    return ScanResult(f"{name}/{result.entry}", list(map(renamed, result.clips)), result.faults, notices)
