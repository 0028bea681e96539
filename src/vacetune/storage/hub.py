"""Finding a local folder, or downloading it from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from vacetune.console import say
from vacetune.errors import UserError


def local_copy(place: Path, key: str, kind: str) -> Path:
    """Returns the folder that a `FolderOrHubName` stands for, which is downloaded if need be.

    `key` is the setting that gave it, and `kind` is `model` or `dataset`.
    """
    if place.is_absolute():
        if not place.is_dir():
            raise UserError(f"{key}={place} is not a folder. Give a {kind}'s folder, or its name on Hugging Face.")
        return place
    from huggingface_hub import snapshot_download

    name, _, revision = place.as_posix().partition("@")

    def fetched(patterns: Sequence[str]) -> Path:
        return Path(snapshot_download(name, repo_type=kind, revision=revision or None, allow_patterns=list(patterns)))

    say(f"Fetching {place} from Hugging Face, unless it is already cached")
    try:
        if kind != "model":
            return fetched(["*"])
        # Many models have their weights in both forms.
        folder = fetched(["*.json", "*.safetensors"])
        return folder if any(folder.glob("*.safetensors")) else fetched(["*.json", "*.bin"])
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{key}={place} is no folder here, and can't be downloaded as a {kind}: {cause}\n"
            "Check the name, or give the folder of a local copy."
        ) from None
