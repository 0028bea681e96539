"""Finds the file that a metadata cell names, whichever operating system wrote it."""

import os
import unicodedata
from contextlib import suppress
from pathlib import Path, PurePosixPath


def plain_name(name: str) -> str:
    """Returns a name with its letter case and accent composition normalised, to match as Windows and macOS do."""
    return unicodedata.normalize("NFC", name).casefold()


class PathFinder:
    """Looks names up from one folder. It lists each folder at most once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str) -> Path:
        """Returns the existing path with that or an equivalent name, or else the path as it was typed."""
        path = self._folder
        for part in PurePosixPath(name.replace("\\", "/")).parts:
            # The parent of a linked folder is that of the real one, as it is for the shell and for DiffSynth.
            path = path.resolve().parent if part == ".." else self._child(path, part)
        return path

    def _child(self, folder: Path, name: str) -> Path:
        if os.path.lexists(folder / name):
            return folder / name
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            with suppress(OSError):
                for path in folder.iterdir():
                    listing.setdefault(plain_name(path.name), []).append(path.name)
        matches = self._listings[folder].get(plain_name(name), [])
        return folder / (matches[0] if len(matches) == 1 else name)
