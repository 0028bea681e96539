"""Reading the YAML files that users write by hand."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from vacetune.errors import UserError
from vacetune.notices import notice
from vacetune.storage.files import read_text

# A comment usually has a space after its `#`, or two before it.
_SEEMS_CUT = re.compile(r"([ \t]+#[^\s#]|[ \t]#[ \t]\d).*")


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
        value = yaml.load(text := read_text(path), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path} is not valid YAML{line}: {error.problem}. "
            "Indent with spaces, and put quotes around text that starts with { or holds a colon."
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}. Save it as plain text.") from None
    _warn_of_cut_text(path, text)
    return value


def _warn_of_cut_text(path: Path, text: str) -> None:
    """Warns of each unquoted value that ends at a `#` which seems to be a part of it, as in `Arm #2` or `#ff0000`."""
    for token in yaml.scan(text, _TextLoader):
        is_unquoted = isinstance(token, yaml.ValueToken) or (isinstance(token, yaml.ScalarToken) and token.plain)
        if is_unquoted and (rest := _SEEMS_CUT.match(text, token.end_mark.index)):
            notice(
                f"{path} line {token.end_mark.line + 1}: YAML takes `{rest[0].strip()}` for a comment, and leaves "
                "it out. If it belongs to the text, put quotes around the whole text."
            )


def with_plain_keys(section: Any) -> Any:
    """Returns a mapping with lower-case keys, in which spaces and hyphens are `_`. Anything else is unchanged."""
    if not isinstance(section, dict):
        return section
    return {re.sub(r"[\s-]+", "_", key.strip().lower()): value for key, value in section.items()}


def as_list(value: Any) -> Any:
    """Returns a value that may be one item, a list of them or empty, as a list."""
    return value if isinstance(value, list) else [value] * bool(value)
