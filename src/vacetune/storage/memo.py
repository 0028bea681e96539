"""Remembers what was learned from files for as long as they stay unchanged."""

import json
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacetune.storage.files import digest, file_digest, visible_entries, write_text

CLOCK_TICK = 0.02  # seconds


def stamp(paths: Iterable[Path]) -> str:
    """Returns a digest of the paths' sizes, times and inodes, without reading their contents.

    It changes whenever one of the files, or a file in one of the folders, is written, replaced, added or removed.
    """
    return digest([(str(path), _status(path)) for path in paths])


def _status(path: Path) -> Any:
    try:
        status = path.stat()
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):
        return [(each.name, _status(each)) for each in visible_entries(path) if each.is_file()]
    # A second write within one tick of the filesystem's clock would leave the same times, so let the tick pass.
    if abs(time.time() - status.st_ctime) < CLOCK_TICK:
        time.sleep(CLOCK_TICK)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@dataclass(frozen=True)
class Memo:
    """A cache of results that were computed from files, stored under `folder`.

    With `refresh`, each result is computed again. With `is_read_only`, new ones are not stored.
    """

    folder: Path
    refresh: bool = False
    is_read_only: bool = False

    def recall(self, question: Any, paths: Iterable[Path], work_out: Callable[[], Any]) -> Any:
        """Returns the result of `work_out`, from the cache if the files at `paths` are unchanged.

        `question` is a JSON value that names the computation. The result must be a JSON value too, and always comes
        back as JSON reads it, so a tuple becomes a list.
        """
        key = digest([question, stamp(paths)])
        note = self.folder / "memo" / key[:2] / f"{key}.json"
        if not self.refresh:
            with suppress(OSError, ValueError, KeyError, TypeError):
                stored = json.loads(note.read_bytes())
                if stored["checksum"] == digest(stored["answer"]):
                    return stored["answer"]
        answer = json.loads(json.dumps(work_out()))
        if not self.is_read_only:
            write_text(note, json.dumps({"answer": answer, "checksum": digest(answer)}), durable=False)
        return answer

    def file_digest(self, path: Path) -> str:
        return self.recall("sha256", [path], lambda: file_digest(path))
