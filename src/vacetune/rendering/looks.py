"""The looks in which footage is rendered, and the file that lists them."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from vacetune.data.media.stills import read_still
from vacetune.data.sources.typed_paths import PathFinder, plain_name
from vacetune.errors import Faults, UserError
from vacetune.rendering.choices import (
    Choices,
    ChosenPicture,
    chosen_picture,
    draw,
    filled,
    read_choices,
    require_matching_slots,
    slots_in,
)
from vacetune.storage.files import digest, file_digest
from vacetune.storage.yaml_files import as_list, read_yaml, with_plain_keys

Picture = Path | ChosenPicture | Literal["source"]  # an image file, or the clip's own reference or first frame

# The fields that `Look.digest` treats in a fixed way. Any other counts only where it is set.
_FIRST_FIELDS = ("name", "prompt", "references", "first_frame", "seed")
# A look's name becomes a folder, so it must be a safe file name that none of the render's own files has.
_NAME = re.compile(r"[^\W_][\w .+-]{0,99}")
_TAKEN_NAMES = ("manifest.jsonl", "render.json", "report.html", "rejected.txt", "accepted.txt")
_MOST_COPIES = 1000


@dataclass(frozen=True)
class Look:
    """One appearance in which any clip can be rendered: a prompt, references, a first frame, and so on."""

    name: str
    prompt: str | None = None  # `{caption}` stands for the clip's own, which is also the default
    references: tuple[Picture, ...] = ()
    first_frame: Picture | None = None
    seed: int | None = None  # `sampling.seed` by default
    # What stays of the source: objects by name or id, or `foreground`. None leaves that to `render.keep`.
    keep: tuple[str, ...] | None = None
    background: Picture | None = None  # an image behind what is kept, in place of a model's video
    choices: Choices = ()
    chosen: tuple[tuple[str, str], ...] = ()  # in a look that `for_episode` returned, the option of each choice

    def for_episode(self, episode: str, default_seed: int) -> "Look":
        """Returns the look with its slots filled by the options that are drawn for that episode."""
        chosen = draw(self.choices, default_seed if self.seed is None else self.seed, self.name, episode)

        def settled(picture: Any) -> Any:
            is_chosen = isinstance(picture, ChosenPicture)
            return dict(picture.files)[filled(picture.template, chosen)] if is_chosen else picture

        return replace(
            self,
            prompt=self.prompt and filled(self.prompt, chosen),
            references=tuple(map(settled, self.references)),
            first_frame=settled(self.first_frame),
            background=settled(self.background),
            choices=(),
            chosen=tuple(chosen.items()),
        )

    def prompt_for(self, caption: str, by_default: str | None) -> str:
        """Returns the prompt for a clip: the look's, or else `by_default`, or else the clip's `caption`.

        `{caption}` within a prompt is replaced by the caption.
        """
        prompt = next(each for each in (self.prompt, by_default, "{caption}") if each is not None)
        return re.sub(r"\{\s*caption\s*\}", lambda _: caption, prompt, flags=re.IGNORECASE).strip()

    def digest(self) -> str:
        """Returns a digest of all that decides the look's videos, with each image's bytes in place of its path.

        A field outside `_FIRST_FIELDS` counts only where it is set, so that adding one leaves stored digests valid.
        """
        later = {
            field.name: _by_content(value)
            for field in fields(self)
            if field.name not in _FIRST_FIELDS and (value := getattr(self, field.name)) != field.default
        }
        pictures = _by_content((*self.references, self.first_frame))
        return digest([self.prompt, self.seed, pictures, *[later] * bool(later)])


def _by_content(value: Any) -> Any:
    """Returns `value` with each path replaced by its file's digest, and each tuple by a list."""
    if isinstance(value, tuple):
        return list(map(_by_content, value))
    return file_digest(value) if isinstance(value, Path) else value


DEFAULT_LOOK = Look("default", references=("source",))


def read_looks(path: Path) -> list[Look]:
    """Returns the looks in a YAML file.

    Raises a UserError with a line for each fault of the file, or of an image that it names.
    """
    entries = with_plain_keys(read_yaml(path))
    entries = entries["looks"] if isinstance(entries, dict) and entries.keys() == {"looks"} else entries
    entries = [entries] if isinstance(entries, dict) and "name" in entries else entries
    if not isinstance(entries, list) or not any(entries):
        raise UserError(f"{path} must be a list of looks. Start each with a line such as `- name: wood`.")
    looks, faults, finder = [], Faults(), PathFinder(path.parent)
    for number, entry in enumerate(entries, 1):
        if entry is not None:
            with faults.collect():
                looks += _looks(f"{path} look {number}", with_plain_keys(entry), finder, path.parent)
    for name, count in Counter(plain_name(look.name) for look in looks).items():
        if count > 1:
            faults.add(f"{path} has {count} looks named {name}. Each needs a name of its own, for its folder.")
    faults.raise_any()
    return looks


class _Entry(BaseModel):
    """One look as its file gives it. Each error's text continues a sentence that starts with the look's location."""

    model_config = ConfigDict(extra="forbid")

    name: str
    prompt: str | None = None
    reference: Annotated[list[str], BeforeValidator(as_list)] = []
    first_frame: str | None = None
    seed: Annotated[int | None, BeforeValidator(lambda text: text or None), Field(ge=0, lt=10**30)] = None
    keep: Annotated[list[str], BeforeValidator(as_list)] = []
    background: str | None = None
    choices: Annotated[dict[str, list[str] | str], BeforeValidator(lambda typed: typed or {})] = {}
    copies: Annotated[int | None, Field(ge=1, le=_MOST_COPIES)] = None

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        # To `re`, a separate accent or a vowel sign is no letter.
        letters = "".join(each for each in name.strip() if not unicodedata.category(each).startswith("M"))
        if not _NAME.fullmatch(letters) or letters.lower() in _TAKEN_NAMES:
            raise ValueError(
                f"is named {name!r}, which can't be its folder. Start with a letter, and use letters, digits, _ and -."
            )
        return unicodedata.normalize("NFC", name.strip())


_WRONG_VALUES = {
    "name": "has no `name`. Give it one, for its folder.",
    "prompt": "has a prompt that YAML doesn't read as text. Put quotes around it.",
    "reference": "has {!r} in place of an image. Give a file's name, or `source`.",
    "first_frame": "has {!r} in place of an image. Give a file's name, or `source`.",
    "background": "has {!r} in place of an image. Give a file's name, in quotes if it starts with {{.",
    "choices": "has choices that aren't lists of text. Write them as {{table: [oak, steel], wall: walls/*.jpg}}.",
    "copies": f"asks for {{}} copies. Give a whole number from 1 to {_MOST_COPIES}.",
    "keep": "keeps {!r}. Give `foreground`, or a list of the objects' names or ids.",
    "seed": "has the seed {}. It must be a whole number, 0 or more.",
}


def _looks(place: str, typed: Any, finder: PathFinder, folder: Path) -> list[Look]:
    """Returns the look for one entry of the file in `folder`, or its copies. `place` names the entry in errors."""
    if not isinstance(typed, dict):
        raise UserError(f"{place} has no keys. Write it as `- name: {typed}`.")
    try:
        entry = _Entry.model_validate(typed)
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(f"{place} {_explained(each)}" for each in error.errors()))) from None
    choices, names = read_choices(place, entry.choices, folder), [*entry.reference, entry.first_frame, entry.background]
    require_matching_slots(place, choices, [text for text in (entry.prompt, *names) if text])

    def picture(name: str) -> Picture:
        if choices and slots_in(name):
            return chosen_picture(place, name, choices, partial(_image, place, finder))
        return "source" if name.strip().lower() == "source" else _image(place, finder, name)

    references = tuple(map(picture, entry.reference))
    first_frame, background = (picture(name) if name else None for name in (entry.first_frame, entry.background))
    if background == "source":
        raise UserError(f"{place} has `background: source`, which would change nothing. Give an image.")
    if background and (unused := [key for key in ("reference", "first_frame") if getattr(entry, key)]):
        raise UserError(f"{place} has a `background`, so no model would see its `{unused[0]}`. Remove one of them.")
    kept = (part.strip() for each in entry.keep for part in each.split(","))
    keep = (
        tuple(name for name in kept if name.lower() not in ("", "none")) if "keep" in entry.model_fields_set else None
    )
    look = Look(entry.name, entry.prompt, references, first_frame, entry.seed, keep, background, choices)
    return [replace(look, name=f"{look.name}-{n}") for n in range(1, entry.copies + 1)] if entry.copies else [look]


def _explained(error: Any) -> str:
    """Returns one of pydantic's errors as the rest of a sentence that starts with the look's location."""
    key, keys = error["loc"][0], list(_Entry.model_fields)
    if error["type"] == "extra_forbidden":
        meant = get_close_matches(key, keys, 1)
        advice = f"Did you mean `{meant[0]}`?" if meant else f"A look has: {', '.join(keys)}."
        return f"has `{key}`, which would be ignored. {advice}"
    return str(error["ctx"]["error"]) if error["type"] == "value_error" else _WRONG_VALUES[key].format(error["input"])


def _image(place: str, finder: PathFinder, name: str) -> Path:
    """Returns the path of the named image once it has been read without error."""
    if "\0" in name:
        raise UserError(f"{place} {_WRONG_VALUES['reference'].format(name)}")
    path = finder.find(str(Path(name.strip()).expanduser()))
    read_still(path)
    return path
