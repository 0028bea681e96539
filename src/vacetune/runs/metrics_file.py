"""`metrics.jsonl`, the record of a run's numbers."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vacetune.storage.files import flush, write_text

Row = dict[str, Any]


class MetricsFile:
    """A file with one JSON object a line, each with its `step`. A value that is not finite is written as null."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self) -> list[Row]:
        """Returns the rows that can be parsed, or none if the file doesn't exist."""
        rows = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # a kill or a full disk can cut the last line short
                rows.append(json.loads(line))
        return rows

    def append(self, step: int, values: Mapping[str, float]) -> None:
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def rewind(self, step: int) -> list[Row]:
        """Drop the rows after `step`, which are about to be trained again, and return the rest."""
        rows = [row for row in self.rows() if row["step"] <= step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in rows))
        return rows

    def flush(self) -> None:
        flush(self.path)
