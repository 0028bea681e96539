"""The `render` section of the config."""

from pydantic import NonNegativeInt

from vacetune.errors import UserError
from vacetune.settings import Settings


class RenderConfig(Settings):
    """How each window of a long video goes on from the one before."""

    overlap: NonNegativeInt
    anchor: bool
    match_colour: bool

    def overlap_within(self, length: int) -> int:
        """For windows of that many frames. Those of one frame can only be independent."""
        if self.overlap >= length > 1:
            raise UserError(
                f"render.overlap={self.overlap} leaves nothing new in a window of {length} frames. "
                f"Use at most {length - 1}."
            )
        return self.overlap if length > 1 else 0
