"""The file that lists the sources of a mix."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vacetune.config.overrides import options_of
from vacetune.config.schema import validated
from vacetune.data.sources.base import Source
from vacetune.data.sources.lerobot import LeRobot
from vacetune.data.sources.mix import INHERITED
from vacetune.data.sources.typed_paths import PathFinder
from vacetune.errors import Faults, UserError
from vacetune.settings import class_named
from vacetune.storage.yaml_files import read_yaml, with_plain_keys

Section = dict[str, Any]


def read_mix(path: Path, mix: Mapping[str, Any], defaults_of: Callable[[str], Section]) -> dict[str, Section]:
    """Reads a mix's YAML file, and returns the config section of each source by name, as `Mix.sources` holds them.

    Args:
        path: The file.
        mix: The mix's own `data` section, from which the sources inherit some keys.
        defaults_of: Gives the default section of an option of `data`, such as `bundles`.
    """
    entries = read_yaml(path)
    if not (isinstance(entries, dict) and entries):
        raise UserError(f"{path} must name each source, as in `sim: {{data: bundles, root: sim, weight: 3}}`.")
    sources, faults = {}, Faults()
    for name, entry in entries.items():
        try:
            sources[name] = _source(name, with_plain_keys(entry), PathFinder(path.parent), mix, defaults_of)
        except UserError as error:
            faults.messages += [f"{path}, source {name}: {line}" for line in str(error).splitlines()]
    faults.raise_any()
    if not any(source["weight"] for source in sources.values()):
        raise UserError(f"Every weight in {path} is 0. Give at least one source a weight.")
    return sources


def _source(
    name: str, entry: Any, finder: PathFinder, mix: Mapping[str, Any], defaults_of: Callable[[str], Section]
) -> Section:
    """Returns the checked config section of one entry of the file, with its `_target_` and weight."""
    if not re.fullmatch(r"\w[\w -]*", name):
        raise UserError("Its name starts its clips' ids, so use only letters, digits, _ and -.")
    if not isinstance(entry, dict):
        raise UserError("It has no keys. Write it as {data: bundles, root: FOLDER}.")
    entry = dict(entry)
    weight, defaults = _weight(entry.pop("weight", None)), _defaults(entry, defaults_of)
    target = defaults.pop("_target_")
    for key in ("root", "depth_model", "objects", "mask_model"):
        if isinstance(typed := entry.get(key), str):
            found = finder.find(str(Path(typed).expanduser()))
            # What is not beside the file may be a name on the hub.
            may_be_a_name = key.endswith("_model") or (key == "root" and issubclass(class_named(target), LeRobot))
            entry[key] = typed if may_be_a_name and not found.exists() and typed.count("/") == 1 else str(found)
    own = {
        key: value for key, value in defaults.items() if key not in INHERITED and (key, value) != ("objects", None)
    } | entry
    member = validated(class_named(target), {key: mix[key] for key in INHERITED} | own)
    if member.max_seg_id != mix["max_seg_id"]:
        raise UserError(
            f"One control serves all sources, so type data.max_seg_id={member.max_seg_id} for the whole mix."
        )
    return {"_target_": target, "weight": weight} | member.model_dump(mode="json", include=set(own))


def _defaults(entry: Section, defaults_of: Callable[[str], Section]) -> Section:
    """Returns the default section of the entry's kind of source, and removes `data` or `_target_` from the entry."""
    kinds = [option for option in options_of("data") if option != "mix"]
    if (kind := str(entry.pop("data", "")).lower()) in kinds:
        return defaults_of(kind)
    if kind or "_target_" not in entry:
        raise UserError(f"`data` is {kind or 'not set'}. Use one of: {', '.join(kinds)}.")
    target = str(entry.pop("_target_"))
    try:
        if issubclass(class_named(target), Source):
            return {"_target_": target}
    except (ImportError, AttributeError, ValueError, TypeError):
        pass
    raise UserError(f"{target} can't be imported as a Source. Put its folder on PYTHONPATH.")


def _weight(typed: Any) -> float:
    try:
        weight = 1.0 if typed is None else float(typed)
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise UserError(f"Its weight is {typed}. It must be a number, 0 or more.")
    return weight
