"""Sorting the words of a command line into Hydra's flags and overrides."""

import re
from pathlib import Path

from vacetune.errors import UserError

_FLAGS_WITH_A_VALUE = {
    "--config-dir",
    "-cd",
    "--config-name",
    "-cn",
    "--config-path",
    "-cp",
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--info",
    "-i",
}


def flags_and_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits the words of a command line into Hydra's flags and the overrides, and refuses any other word.

    Hydra itself refuses overrides on both sides of a flag.
    """
    flags: list[str] = []
    typed = []
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("-"):
            flags += word.split("=", 1)
        elif before in _FLAGS_WITH_A_VALUE and "=" not in word:
            flags.append(word)
        elif "=" in word or re.fullmatch(r"~[\w.]+", word):
            typed.append(word)
        elif Path(word).is_dir():
            raise UserError(f"`{word}` needs a key in front, such as run={word}, resume={word} or data.root={word}.")
        else:
            raise UserError(f"`{word}` is not key=value. Type it as optim.lr=1e-4, or as caption='two words'.")
    known = _FLAGS_WITH_A_VALUE | {"-m", "--multirun", "--resolve", "--hydra-help"}
    if unknown := [flag for flag in flags if flag.startswith("-") and flag not in known]:
        raise UserError(f"{unknown[0]} is not an option. Settings are typed as key=value, such as optim.lr=1e-4.")
    return flags, typed
