"""A clip with every choice made."""

from dataclasses import dataclass, field

from vacetune.data.augment import Augmentation, Values
from vacetune.data.fit import View
from vacetune.data.tasks import Task
from vacetune.data.types import Clip, Shape


@dataclass(frozen=True)
class Recipe:
    """All that decides one sample's pixels: a clip, its frames, its crop, its augmentation values and its task."""

    clip: Clip
    indices: tuple[int, ...]
    real_frames: int  # later indices are padding
    view: View
    caption: str
    reference_frame: int | None = None  # stands in for a reference image that the clip lacks
    effects: tuple[tuple[Augmentation, Values], ...] = ()
    # To measure control gain: "control", "reference" or one channel's name, and the recipe that it is taken from.
    swap: "tuple[str, Recipe] | None" = None
    task: Task = field(default_factory=Task)

    @property
    def has_mask(self) -> bool:
        """Whether its plates have an inpainting mask."""
        return self.task.has_mask("vace_mask" in self.clip.layers)

    @property
    def shape(self) -> Shape:
        references = len(self.clip.references) or int(self.reference_frame is not None)
        return Shape(len(self.indices), self.view.size, references)
