"""The `bundle` section of the config."""

import re
from typing import Annotated, Any, Literal

from pydantic import PositiveFloat, PositiveInt, field_validator

from vacetune.settings import Mark, Settings, Text, UserPath

_NAMED_IDS = {"background": "0", "robot": "1"}


class BundleConfig(Settings):
    """The settings for how `vacetune bundle` reads footage and cuts it into windows."""

    window: PositiveInt  # in frames
    hop: PositiveInt | None  # frames from one window's start to the next; None is `window`
    episode: Text | None
    fps: PositiveFloat | None
    reference: UserPath | None
    depth_kind: Literal["auto", "inverse", "metric"]
    colours: Annotated[dict[tuple[int, int, int], int], Mark.FREE_TEXT]  # RGB -> segmentation id
    other_colours: Literal["objects", "background"]

    @field_validator("colours", mode="before")
    @classmethod
    def _parse(cls, text: Any) -> dict[tuple[int, ...], int]:
        """Parses text such as `robot:ff8000,2:00ff00` into the id of each RGB colour."""
        colours = {}
        for pair in re.findall(r"[^\s,;]+", str(text or "").lower()):
            match = re.fullmatch(r"(\w+)[:=]#?([0-9a-f]{6})", pair)
            id = _NAMED_IDS.get(match[1], match[1]) if match else ""
            if not match or not id.isdigit() or int(id) > 255:
                raise ValueError(f"{pair} is not ID:COLOUR. Write it as in background:000000,robot:ff8000,2:00ff00.")
            colours[tuple(bytes.fromhex(match[2]))] = int(id)
        return colours
