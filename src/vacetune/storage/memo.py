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

CLOCK_TICK = 0.02


def stamp(paths: Iterable[Path]) -> str:
    """Changes whenever one of the files, or a file in one of the folders, is written, replaced, added or removed."""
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
    """Answers about files, stored under `folder`. With `refresh`, each is worked out again."""

    folder: Path
    refresh: bool = False
    is_read_only: bool = False

    def recall(self, question: Any, paths: Iterable[Path], work_out: Callable[[], Any]) -> Any:
        """The JSON value that `work_out` gave for this question about these files."""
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
