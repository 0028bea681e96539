"""Telling which scores can be compared. A score set is a choice of clips and frames, and a way to score them."""

from collections.abc import Mapping, Sequence
from typing import Any

from vacetune.data.recipe import Recipe
from vacetune.data.types import Clip
from vacetune.storage.files import digest, file_digest

Row = Mapping[str, Any]
SCORE_VERSION = 2  # version 1 counted the reference frames in the loss
LOSS_SET, SAMPLE_SET = "val/set", "val/sample_set"


def set_id(recipes: Sequence[Recipe], settings: Any) -> int:
    """Returns the id of a score set: the frames that were scored, and the JSON `settings` that say how.

    It has 48 bits, so that a float holds it exactly, because all logged values are floats.
    """
    clips = sorted((each.clip.id, list(each.indices), list(each.view.size)) for each in recipes)
    return int(digest([SCORE_VERSION, clips, settings])[:12], 16)


def target_digest(clip: Clip) -> str:
    """Returns the digest of a clip's target file, or the clip's own digest if it has no such file.

    The clip's digest covers its control's files too, which would keep runs with different controls from being compared.
    """
    target = clip.files.get("target")
    return file_digest(target) if target and target.is_file() else clip.digest


def set_key(metric: str) -> str:
    """Returns the key under which a row holds the score set's id for a metric such as `val/psnr`."""
    return LOSS_SET if metric.startswith(("val/loss", "val/control_gain")) or metric.endswith("/loss") else SAMPLE_SET


def comparable_rows(rows: Sequence[Row], metric: str) -> list[Row]:
    """Returns the rows that have this metric and the same score set as the last such row.

    A row of score version 1 names no set.
    """
    having, key = [row for row in rows if metric in row], set_key(metric)
    return [row for row in having if row.get(key) == having[-1].get(key)]
