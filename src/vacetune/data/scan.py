"""Turning a source's entries into checked Clips, or into a list of faults."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from vacetune.console import counted, warn, with_progress
from vacetune.data.identity import contents_digest
from vacetune.data.sources.base import Source
from vacetune.data.types import Clip, Entry
from vacetune.errors import UserError
from vacetune.notices import Notice, gathering
from vacetune.settings import Mark
from vacetune.storage.memo import Memo, stamp
from vacetune.threads import cores, prefetch_map

# Raise it when a source's checks or its Clips change, so that remembered results are not used.
SCAN_VERSION = 4
_CLIPS = TypeAdapter(list[Clip])


@dataclass(frozen=True)
class ScanResult:
    """The clips that one entry gave, or else its faults."""

    entry: str
    clips: list[Clip] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


def scan(source: Source, entries: Sequence[Entry], layers: frozenset[str], memo: Memo) -> list[ScanResult]:
    """Decode each entry once, in parallel. An entry whose files are unchanged is not opened again."""
    asked = [SCAN_VERSION, source.identity(*source.marked_keys(Mark.NOT_IN_SCAN)), sorted(layers)]

    def inspected(entry: Entry) -> Any:
        before = stamp(entry.files.values())
        with gathering() as notices:
            clips = [_fingerprinted(clip) for clip in source.inspect(entry, layers)]
        if stamp(entry.files.values()) != before:
            raise UserError(f"The files of {entry.id} changed while they were read. Start again when they are whole.")
        return _CLIPS.dump_python(clips, mode="json"), notices

    def examine(entry: Entry) -> ScanResult:
        question = [asked, entry.id, entry.episode, list(entry.files), entry.details]
        try:
            clips, notices = memo.recall(question, entry.files.values(), lambda: inspected(entry))
        except UserError as error:
            return ScanResult(entry.id, faults=str(error).splitlines())
        noticed = [Notice(subject or entry.id, text) for subject, text in notices]
        return ScanResult(entry.id, _CLIPS.validate_python(clips), notices=noticed)

    return list(with_progress("Checking clips", prefetch_map(examine, entries, cores()), len(entries)))


def _fingerprinted(clip: Clip) -> Clip:
    return replace(clip, digest=contents_digest(clip), stamp=stamp(clip.paths))


def usable_clips(source: Source, scan_results: Sequence[ScanResult]) -> tuple[list[Clip], dict[str, list[str]]]:
    """The good clips, and the faults of each entry that was skipped."""
    clips = [clip for result in scan_results for clip in result.clips]
    skipped = {result.entry: result.faults for result in scan_results if result.faults}
    faults = [fault for each in skipped.values() for fault in each]
    tally = f"{len(skipped)} of {counted(len(scan_results), 'clip')} can't be used"
    if skipped and (source.on_error == "fail" or not clips):
        advice = " Mend them, or go on without them with data.on_error=skip." if clips else ""
        raise UserError("\n".join([*faults, f"{tally}.{advice}"]))
    if skipped:
        warn("\n".join([f"{tally}, and data.on_error=skip leaves them out:", *faults]))
    return clips, skipped


def is_damage(faults: Sequence[str]) -> bool:
    """Whether a file that is there has failed to decode, as opposed to being absent or of the wrong kind."""
    return any(" is damaged" in fault for fault in faults)
