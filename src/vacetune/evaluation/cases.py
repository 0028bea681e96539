"""The recipes on which a model is scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2

from vacetune.data.dataset import PlateDataset
from vacetune.data.recipe import Recipe
from vacetune.data.tasks import TaskName
from vacetune.data.types import Clip

_OTHER_PICTURE = 20  # mean grey levels; two frames of one scene differ by less


@dataclass(frozen=True)
class ValidationCase:
    """The recipes on which one clip is validated.

    They are the plain recipe, the same with another clip's control or reference, and the same under each task.
    """

    recipe: Recipe
    swapped: dict[str, Recipe]  # by the name of the gain that each measures
    tasks: dict[TaskName, Recipe]  # for a run that trains more than plain control

    @property
    def recipes(self) -> list[Recipe]:
        return [self.recipe, *self.swapped.values(), *self.other_tasks.values()]

    @property
    def other_tasks(self) -> dict[TaskName, Recipe]:
        return {name: recipe for name, recipe in self.tasks.items() if name != "control"}


def validation_cases(dataset: PlateDataset, clips: Sequence[Clip], donors: Sequence[Clip]) -> list[ValidationCase]:
    """Returns a case for each clip.

    `donors` are the clips whose control or reference may be swapped in. With none, control gain is not measured.
    """
    return [_case(dataset, clip, donors) for clip in clips]


def _case(dataset: PlateDataset, clip: Clip, donors: Sequence[Clip]) -> ValidationCase:
    recipe, swapped = dataset.plain_recipe(clip), {}
    place = next((index for index, donor in enumerate(donors) if donor.id == clip.id), 0)
    # Another episode if there is one, because windows of the same episode look alike.
    others = sorted([*donors[place:], *donors[:place]], key=lambda donor: donor.episode == clip.episode)
    others = [donor for donor in others if donor.digest != clip.digest]
    plain = (dataset.plain_recipe(other, recipe.view.size) for other in others)
    if donor := next((each for each in plain if len(each.indices) == len(recipe.indices)), None):
        swapped["control_gain"] = replace(recipe, swap=("control", donor))
        swapped |= {f"control_gain_{name}": replace(recipe, swap=(name, donor)) for name in dataset.control.channels}
    if recipe.shape.references:
        plain = (dataset.plain_recipe(other, recipe.view.size) for other in others)
        if reference_donor := next((each for each in plain if each.shape.references), None):
            swapped["control_gain_reference"] = replace(recipe, swap=("reference", reference_donor))
    return ValidationCase(recipe, swapped, {} if dataset.tasks.names == ["control"] else dataset.task_recipes(recipe))


def references_differ(dataset: PlateDataset, cases: Sequence[ValidationCase]) -> bool:
    """Returns whether the swap of references gives the cases clearly other pictures, on average."""
    distances = []
    for case in cases:
        if (swapped := case.swapped.get("control_gain_reference")) and swapped.swap:
            own, other = (next(dataset.references(each)) for each in (case.recipe, swapped.swap[1]))
            distances.append(cv2.absdiff(own, other).mean())
    return bool(distances) and sum(distances) / len(distances) > _OTHER_PICTURE
