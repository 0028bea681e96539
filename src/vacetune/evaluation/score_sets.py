"""Which scores can be compared: those of the same clips, under the same definition."""

from collections.abc import Mapping, Sequence
from typing import Any

from vacetune.data.recipe import Recipe
from vacetune.data.types import Clip
from vacetune.storage.files import digest, file_digest

Row = Mapping[str, Any]
SCORE_VERSION = 2  # version 1 counted the reference frames in the loss
LOSS_SET, SAMPLE_SET = "val/set", "val/sample_set"


def set_id(recipes: Sequence[Recipe], settings: Any) -> int:
    """Names the frames that were scored, and how. It is a number that a float holds, as all logged values are."""
    clips = sorted((each.clip.id, list(each.indices), list(each.view.size)) for each in recipes)
    return int(digest([SCORE_VERSION, clips, settings])[:12], 16)


def target_digest(clip: Clip) -> str:
    """A clip's own digest covers its control's files too, and runs with different controls can be compared."""
    target = clip.files.get("target")
    return file_digest(target) if target and target.is_file() else clip.digest


def set_key(metric: str) -> str:
    """The key of the row that names the set of a metric such as `val/psnr`."""
    return LOSS_SET if metric.startswith(("val/loss", "val/control_gain")) or metric.endswith("/loss") else SAMPLE_SET


def comparable_rows(rows: Sequence[Row], metric: str) -> list[Row]:
    """The rows with this metric that were scored as its last one was. A row of version 1 names no set."""
    having, key = [row for row in rows if metric in row], set_key(metric)
    return [row for row in having if row.get(key) == having[-1].get(key)]
