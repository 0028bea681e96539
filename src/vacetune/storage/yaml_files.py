"""Reading the YAML files that users write by hand."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from vacetune.errors import UserError
from vacetune.storage.files import read_text


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that keeps scalars as text, and refuses a key that is given twice.

    Plain YAML would read a look named `no` as false and `010` as 8.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key is not text", problem_mark=key.start_mark)
            if key.value.lower() in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(key.value.lower())
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), ["~", "n", "N", ""])
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def read_yaml(path: Path) -> Any:
    """Returns a YAML file as lists, mappings, text and None. Any fault is a `UserError`, with its line if known."""
    try:
        return yaml.load(read_text(path), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path} is not valid YAML{line}: {error.problem}. "
            "Indent with spaces, and put quotes around text that starts with { or holds a colon."
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}. Save it as plain text.") from None


def with_plain_keys(section: Any) -> Any:
    """Returns a mapping with lower-case keys, in which spaces and hyphens are `_`. Anything else is unchanged."""
    if not isinstance(section, dict):
        return section
    return {re.sub(r"[\s-]+", "_", key.strip().lower()): value for key, value in section.items()}


def as_list(value: Any) -> Any:
    """Returns a value that may be one item, a list of them or empty, as a list."""
    return value if isinstance(value, list) else [value] * bool(value)
