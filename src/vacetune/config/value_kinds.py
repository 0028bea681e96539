"""What kind of value a config key takes, as its field's type says. That decides how a typed value is quoted."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml

from vacetune.settings import Mark, Settings, class_named


class Kind(Enum):
    """The kinds of value that Hydra's grammar would misread."""

    PATH = auto()
    PATHS = auto()
    TEXT = auto()
    NAMES = auto()


@cache
def kind_of(key: str, conf: Path) -> Kind | None:
    """Returns the kind of a dotted key in any option of its group, or None if its value needs no quotes.

    `conf` is the folder that holds the config groups.
    """
    from vacetune.config.arguments import Arguments
    from vacetune.config.schema import RunConfig

    if key in ("hydra.run.dir", "hydra.sweep.dir"):
        return Kind.PATH
    section, _, name = key.rpartition(".")
    owners = (
        _classes_of(section, conf, {**RunConfig.model_fields, **Arguments.model_fields}) if section else [Arguments]
    )
    field = next((owner.model_fields[name] for owner in owners if name in owner.model_fields), None)
    if field is None or name == "bundle":
        return None
    parts = [*field.metadata, *_parts_of(field.annotation)]
    is_a_list = any(get_args(part)[-1:] == (...,) for part in parts)
    if Path in parts:
        return Kind.PATHS if is_a_list else Kind.PATH
    if Mark.FREE_TEXT in parts:
        return Kind.NAMES if is_a_list else Kind.TEXT
    return None


def _classes_of(section: str, conf: Path, fields: dict[str, Any]) -> Iterator[type[Settings]]:
    """Yields the section's own class, and then those that its options name. Each is imported only when reached."""
    if section in fields and isinstance(own := fields[section].annotation, type) and issubclass(own, Settings):
        yield own
        for path in sorted((conf / section).glob("*.yaml")):
            option = yaml.safe_load(path.read_text())
            if target := option.get(section, option).get("_target_"):
                yield class_named(target)


def _parts_of(annotation: Any) -> Iterator[Any]:
    """Yields the type and all that it is made of, down into the fields of a section."""
    yield annotation
    is_a_section = isinstance(annotation, type) and issubclass(annotation, Settings)
    for part in (
        [field.annotation for field in annotation.model_fields.values()] if is_a_section else get_args(annotation)
    ):
        yield from _parts_of(part)
