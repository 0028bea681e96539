"""The `cache` section of the config."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveInt

from vacetune.settings import Mark, Settings, UserPath


class CacheConfig(Settings):
    """Where encoded clips are kept, and how many augmented variants each clip has."""

    dir: Annotated[UserPath, Mark.OPERATIONAL]
    enabled: Annotated[bool, Mark.OPERATIONAL]
    variants: PositiveInt | None
    seed: NonNegativeInt
