"""The base of every config section."""

import inspect
import pkgutil
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from vacetune.storage.files import file_digest
from vacetune.storage.migrations import present_target

UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Probability = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """Both the schema of a section and its behaviour. Defaults live in `conf/`, and constructors do no I/O."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def stable_name(cls) -> str:
        """The name in stored runs and cache keys, wherever the class lives. A renamed class returns its old one."""
        return cls.__qualname__

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def identity(self, *ignored: str) -> list[Any]:
        """What a cache key needs to know about this section: its class, its values and a plug-in's code."""
        return [
            self.stable_name(),
            *plugin_digests(type(self)),
            self.model_dump(mode="json", exclude=set(ignored)),
        ]


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("vacetune.")


def class_named(target: str) -> Any:
    """Import what a `_target_` names, by its present path or by a former one."""
    return pkgutil.resolve_name(present_target(target))


def stable_name_of(target: str) -> str:
    """The name by which two `_target_` paths are compared. A plug-in's is its whole path, as it may be anyone's."""
    try:
        kind = class_named(target) if target.startswith("vacetune.") else None
    except (ImportError, AttributeError, ValueError):
        return target
    return kind.stable_name() if isinstance(kind, type) and issubclass(kind, Settings) else target


@cache
def plugin_digests(kind: type) -> tuple[str, ...]:
    # Our own code is covered by the render version. A user's can change at any time.
    theirs = [base for base in kind.__mro__ if issubclass(base, Settings) and not is_built_in(base)]
    return tuple(file_digest(Path(inspect.getfile(base))) for base in theirs)
