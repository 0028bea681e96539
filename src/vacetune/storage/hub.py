"""Finding a local folder, or downloading it from the Hugging Face hub."""

import logging
from collections.abc import Sequence
from pathlib import Path

from vacetune.console import say
from vacetune.errors import UserError
from vacetune.storage.files import visible_entries


def local_copy(place: Path, key: str, kind: str, in_all_forms: bool = False) -> Path:
    """Returns the folder that a `FolderOrHubName` stands for, which is downloaded if need be.

    `key` is the setting that gave it, and `kind` is `model` or `dataset`. A model's weights are fetched as
    safetensors if it has those, or with `in_all_forms` also as `.bin` files.
    """
    if place.is_absolute():
        if not place.is_dir():
            raise UserError(f"{key}={place} is not a folder. Give a {kind}'s folder, or its name on Hugging Face.")
        return place
    from huggingface_hub import snapshot_download

    name, _, revision = place.as_posix().partition("@")

    def fetched(patterns: Sequence[str]) -> Path:
        return Path(snapshot_download(name, repo_type=kind, revision=revision or None, allow_patterns=list(patterns)))

    for client in ("httpx", "httpx2"):  # under Hydra they would print each request
        logging.getLogger(client).setLevel(logging.WARNING)
    say(f"Fetching {place} from Hugging Face, unless it is already cached")
    try:
        if kind != "model":
            return fetched(["*"])
        # Many models have their weights in both forms.
        folder = fetched(["*.json", "*.safetensors"])
        return folder if any(folder.glob("*.safetensors")) and not in_all_forms else fetched(["*.json", "*.bin"])
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{key}={place} is no folder here, and can't be downloaded as a {kind}: {cause}\n"
            "Check the name, or give the folder of a local copy."
        ) from None


def model_files(folder: Path, in_all_forms: bool = False) -> list[Path]:
    """Returns the settings and weights in a transformers model's folder. `in_all_forms` is as for `local_copy`."""
    suffixes = (".json", ".safetensors", *[".bin"] * (in_all_forms or not any(folder.glob("*.safetensors"))))
    return [path for path in visible_entries(folder) if path.suffix in suffixes]
