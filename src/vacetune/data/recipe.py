"""Defines the Recipe: a clip with every random choice already made."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from vacetune.data.augment import Augmentation, Values
from vacetune.data.fit import View
from vacetune.data.grid import tile_size
from vacetune.data.tasks import Task
from vacetune.data.types import Clip, Shape


@dataclass(frozen=True)
class Recipe:
    """A record of all that decides one sample's pixels: a clip, its frames, crop, augmentation values and task."""

    clip: Clip
    indices: tuple[int, ...]  # the clip's frame for each frame of the sample
    real_frames: int  # how many of `indices` are not padding
    view: View
    caption: str
    reference_frame: int | None = None  # stands in for a reference image that the clip lacks
    effects: tuple[tuple[Augmentation, Values], ...] = ()
    # To measure control gain: "control", "reference" or one channel's name, and the recipe that it is taken from.
    swap: "tuple[str, Recipe] | None" = None
    task: Task = field(default_factory=Task)
    whole_tiles: bool = False  # a grid's cameras are stretched to their tiles, and not cropped

    @property
    def has_mask(self) -> bool:
        """Returns whether the recipe's plates have an inpainting mask."""
        return self.task.has_mask("vace_mask" in self.clip.layers)

    @property
    def shape(self) -> Shape:
        references = len(self.clip.references) or int(self.reference_frame is not None)
        return Shape(len(self.indices), self.view.size, references)

    def tiles(self) -> Iterator["Recipe"]:
        """Yields a recipe for each camera of a grid, with the same frames and augmentation values, at a tile's size."""
        size = tile_size(self.view.size, len(self.clip.tiles))
        for camera in self.clip.tiles:
            view = View.whole(size) if self.whole_tiles else View.covering(camera.size, size, size)
            for augmentation, values in self.effects:
                view = augmentation.on_view(values, view)
            yield replace(self, clip=camera, view=view)
