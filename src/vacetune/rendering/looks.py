"""The looks in which footage is rendered, and the file that lists them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from vacetune.data.media.stills import read_still
from vacetune.data.sources.typed_paths import PathFinder, plain_name
from vacetune.errors import Faults, UserError
from vacetune.storage.files import digest, file_digest
from vacetune.storage.yaml_files import read_yaml, with_plain_keys

Picture = Path | Literal["source"]

_KEYS = ("name", "prompt", "reference", "first_frame", "seed")
_FIRST_FIELDS = ("name", "prompt", "references", "first_frame", "seed")
# A name becomes a folder, beside these files.
_NAME = re.compile(r"[^\W_][\w .+-]{0,99}")
_TAKEN_NAMES = ("manifest.jsonl", "render.json", "report.html")


@dataclass(frozen=True)
class Look:
    """One appearance, for any clip."""

    name: str
    prompt: str | None = None  # `{caption}` stands for the clip's own, which is also the default
    references: tuple[Picture, ...] = ()
    first_frame: Picture | None = None
    seed: int | None = None  # `sampling.seed` by default

    def prompt_for(self, caption: str, by_default: str | None) -> str:
        prompt = next(each for each in (self.prompt, by_default, "{caption}") if each is not None)
        return re.sub(r"\{\s*caption\s*\}", lambda _: caption, prompt, flags=re.IGNORECASE).strip()

    def digest(self) -> str:
        """A digest of all that decides the look's videos, with each image's bytes in place of its path.

        A field that the first release lacked counts only where it is set, so that stored looks keep their digests.
        """
        later = {
            field.name: _by_content(value)
            for field in fields(self)
            if field.name not in _FIRST_FIELDS and (value := getattr(self, field.name)) != field.default
        }
        pictures = _by_content((*self.references, self.first_frame))
        return digest([self.prompt, self.seed, pictures, *[later] * bool(later)])


def _by_content(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_by_content, value))
    return file_digest(value) if isinstance(value, Path) else value


DEFAULT_LOOK = Look("default", references=("source",))


def read_looks(path: Path) -> list[Look]:
    """The error has a line for each fault of the file, or of an image that it names."""
    entries = with_plain_keys(read_yaml(path))
    entries = entries["looks"] if isinstance(entries, dict) and entries.keys() == {"looks"} else entries
    entries = [entries] if isinstance(entries, dict) and "name" in entries else entries
    if not isinstance(entries, list) or not any(entries):
        raise UserError(f"{path} must be a list of looks. Start each with a line such as `- name: wood`.")
    looks, faults, finder = [], Faults(), PathFinder(path.parent)
    for number, entry in enumerate(entries, 1):
        if entry is not None:
            with faults.collect():
                looks.append(_look(f"{path} look {number}", with_plain_keys(entry), finder))
    for name, count in Counter(plain_name(look.name) for look in looks).items():
        if count > 1:
            faults.add(f"{path} has {count} looks named {name}. Each needs a name of its own, for its folder.")
    faults.raise_any()
    return looks


def _look(place: str, entry: Any, finder: PathFinder) -> Look:
    if not isinstance(entry, dict):
        raise UserError(f"{place} has no keys. Write it as `- name: {entry}`.")
    if faults := [f"{place} {fault}" for fault in _faults(entry)]:
        raise UserError("\n".join(faults))
    references = entry.get("reference") or []
    return Look(
        unicodedata.normalize("NFC", entry["name"].strip()),
        entry.get("prompt"),
        tuple(_picture(place, name, finder) for name in (references if isinstance(references, list) else [references])),
        _picture(place, entry["first_frame"], finder) if entry.get("first_frame") else None,
        int(entry["seed"]) if entry.get("seed") else None,
    )


def _faults(entry: dict[str, Any]) -> Iterator[str]:
    for key in sorted(entry.keys() - set(_KEYS)):
        meant = get_close_matches(key, _KEYS, 1)
        advice = f"Did you mean `{meant[0]}`?" if meant else f"A look has: {', '.join(_KEYS)}."
        yield f"has `{key}`, which would be ignored. {advice}"
    name, seed = str(entry.get("name") or "").strip(), entry.get("seed")
    if not name:
        yield "has no `name`. Give it one, for its folder."
    elif not _NAME.fullmatch(_without_accents(name)) or name.lower() in _TAKEN_NAMES:
        yield f"is named {name!r}, which can't be its folder. Start with a letter, and use letters, digits, _ and -."
    if not isinstance(entry.get("prompt"), str | None):
        yield "has a prompt that YAML doesn't read as text. Put quotes around it."
    if seed and not (isinstance(seed, str) and re.fullmatch(r"[0-9]{1,30}", seed)):
        yield f"has the seed {seed}. It must be a whole number, 0 or more."


def _without_accents(name: str) -> str:
    """To `re`, a separate accent or a vowel sign is no letter."""
    return "".join(each for each in name if not unicodedata.category(each).startswith("M"))


def _picture(place: str, name: Any, finder: PathFinder) -> Picture:
    if not isinstance(name, str) or "\0" in name:
        raise UserError(f"{place} has {name!r} in place of an image. Give a file's name, or `source`.")
    if name.strip().lower() == "source":
        return "source"
    path = finder.find(str(Path(name.strip()).expanduser()))
    read_still(path)
    return path
