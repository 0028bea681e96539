"""Long footage to render, and what a render wrote."""

import json
from pathlib import Path

from tests.support.cli import vacetune
from tests.support.media import bundle, window
from vacetune.data.demo.episode import Episode


def episode(name="ep0", frames=14, number=0, root="data", cuts=None, **options):
    """A demo episode as bundle windows, one for each of the `cuts`. Returns its layers."""
    scene = Episode(7, number)
    video = scene.video(frames)
    video["mask"] = video.pop("fg_mask")
    for place, (start, end) in enumerate(cuts or [(0, frames)]):
        layers = {layer: pixels[start:end] for layer, pixels in video.items()} | {"plate": scene.plate()} | options
        bundle(folder := window(name, place, root), end - start, (80, 120), **layers)
        (folder / "sample.json").write_text(json.dumps({"frame_range": [start, end]}))
    return video | {"plate": scene.plate()}


def render(run, *words, out="out", status=0):
    data = [] if any(str(word).startswith("data=") for word in words) else ["data=bundles", "data.root=data"]
    return vacetune("render", f"run={run}", *data, f"out={out}", *words, status=status).text


def manifest(out="out"):
    return [json.loads(line) for line in Path(out, "manifest.jsonl").read_text().splitlines()]


def videos(out="out"):
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in Path(out).rglob("*.mp4")}


def files(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def looks(text="- name: wood\n  prompt: Wood. {caption}\n  seed: 1\n- name: own\n  reference: source\n"):
    Path("looks.yaml").write_text(text)
    return "looks=looks.yaml"
