"""Folders that may lie on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from vacetune.console import say
from vacetune.errors import UserError


def local_copy(place: Path, key: str, kind: str, patterns: Sequence[str] | None = None) -> Path:
    """`place` is a `FolderOrHubName`, which the setting `key` gave. `kind` is `model` or `dataset`."""
    if place.is_absolute():
        if not place.is_dir():
            raise UserError(f"{key}={place} is not a folder. Give a {kind}'s folder, or its name on Hugging Face.")
        return place
    from huggingface_hub import snapshot_download

    say(f"Fetching {place} from Hugging Face, unless it is already cached")
    try:
        return Path(snapshot_download(place.as_posix(), repo_type=kind, allow_patterns=list(patterns or ["*"])))
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{key}={place} is no folder here, and can't be downloaded as a {kind}: {cause}\n"
            "Check the name, or give the folder of a local copy."
        ) from None
