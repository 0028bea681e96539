"""The digest by which a run and the cache know a clip."""

from dataclasses import replace

from vacetune.data.media.inspection import inspect_video
from vacetune.data.types import Clip
from vacetune.storage.files import digest, file_digest
from vacetune.storage.memo import Memo

DIGEST_VERSION = 2
_VERSION_1_SEEK_SPACING = 32


def contents_digest(clip: Clip) -> str:
    """Covers the files' bytes and what the source made of them. It holds no path, caption or seek hint."""
    files = {role: file_digest(path) for role, path in clip.files.items()}
    return digest([files, [file_digest(path) for path in clip.references], sorted(clip.layers), clip.details])


def digest_under(version: int, clip: Clip, memo: Memo) -> str:
    """The clip's digest under the rule that a stored run used."""
    if version == DIGEST_VERSION or not clip.seek_hints:
        return clip.digest
    return memo.recall(["digest", version, clip.digest], [], lambda: _version_1_digest(clip))


def _version_1_digest(clip: Clip) -> str:
    """Version 1 also covered each video's seek points, so they are found again at the spacing that it used."""
    details = dict(clip.details)
    for role in clip.seek_hints:
        video = inspect_video(clip.files[role], seek_spacing=_VERSION_1_SEEK_SPACING)
        details[role] = details[role] | {"landmarks": video.seek_points}
    return contents_digest(replace(clip, details=details))
