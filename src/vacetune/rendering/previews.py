"""Writes small copies of a clip's source and control for the render's page, as a browser may not play the originals."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from vacetune.data.media.video_writer import Encoding, video_writer
from vacetune.data.types import Plates, Size
from vacetune.rendering.folder import RenderFolder
from vacetune.rendering.footage import Footage
from vacetune.rendering.windows import resized

_WIDTH = 416
_QUICK = Encoding("libx264", {"crf": "23", "preset": "superfast"})


def preview_files(folder: RenderFolder, source_digest: str) -> dict[str, Path]:
    """Returns the paths for the previews of the footage with that digest, by label: `source` and `control`."""
    # Not `.mp4`, so that a search for the render's videos finds only those.
    return {label: folder.previews_dir / f"{source_digest[:20]}-{label}.m4v" for label in ("source", "control")}


def lacks_previews(folder: RenderFolder, footage: Footage) -> bool:
    return not preview_files(folder, footage.whole.digest)["control"].exists()


def with_previews(folder: RenderFolder, footage: Footage, windows: Iterable[Plates]) -> Iterator[Plates]:
    """Yields `windows` unchanged, and writes the footage's previews from them on the way."""
    clip, width = footage.whole.first, min(footage.size.width, _WIDTH)
    size = Size(max(2, round(width * clip.size.height / clip.size.width / 2) * 2), width)
    paths, written = preview_files(folder, footage.whole.digest), 0
    with ExitStack() as stack:
        writers = {
            label: stack.enter_context(video_writer(paths[label], clip.fps, footage.whole.times, encoding=_QUICK))
            for label in ("control", *["source"] * ("target" in clip.layers))
        }
        for plates, span in zip(windows, footage.spans, strict=True):
            yield plates
            for label, add in writers.items():
                frames = plates.target if label == "source" else plates.control
                assert frames is not None
                for frame in frames[written - span.start : len(span)]:
                    add(resized(frame, size))
            written = span.stop
