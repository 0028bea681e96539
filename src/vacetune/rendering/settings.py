"""The `render` section of the config."""

from pydantic import NonNegativeInt

from vacetune.errors import UserError
from vacetune.settings import Settings


class RenderConfig(Settings):
    """The settings for how each window of a long video continues from the one before."""

    overlap: NonNegativeInt  # how many of a window's last frames the next one starts with
    anchor: bool  # whether to apply `ColourAnchor`
    match_colour: bool  # whether to apply `ColourMatch`

    def overlap_within(self, length: int) -> int:
        """Returns the overlap for windows of `length` frames, which is 0 for windows of a single frame.

        Raises a UserError if the overlap would leave a window no new frame.
        """
        if self.overlap >= length > 1:
            raise UserError(
                f"render.overlap={self.overlap} leaves nothing new in a window of {length} frames. "
                f"Use at most {length - 1}."
            )
        return self.overlap if length > 1 else 0
