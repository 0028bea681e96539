"""Test data, written without the code under test."""

import json
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

EXPECTED = json.loads((Path(__file__).parents[1] / "fixtures" / "expected.json").read_text())


def encode(
    path, frames, codec="ffv1", pix_fmt=None, fps=16, options=None, times=None, rotation=0, muxer=None, **colour
):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    source = "rgb24" if frames[0].ndim == 3 else "gray16le" if frames[0].dtype == np.uint16 else "gray"
    # Otherwise x264's pixels vary with the CPU, and with AVX-512 from one call to the next.
    options = ({"x264-params": "cpu-independent=1"} if codec.startswith("libx264") else {}) | (options or {})
    with av.open(str(path.absolute()), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pix_fmt or ("yuv420p" if codec != "ffv1" else "bgr0" if source == "rgb24" else source)
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), source)
            frame = frame.reformat(format=stream.pix_fmt, **colour)
            if times is not None:
                frame.pts, frame.time_base = round(times[index] * 1000), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if codec == "libsvtav1":
        # As root, that encoder leaves its caller with real-time priority, which starves all other tests.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def decode(path, format="rgb24"):
    with av.open(str(Path(path).absolute()), metadata_errors="ignore") as container:
        return np.stack([frame.to_ndarray(format=format) for frame in container.decode(video=0)])


def noise(*shape, seed=0, below=256):
    return np.random.default_rng(seed).integers(below, size=shape).astype(np.uint8)


def flat(colour, frames=5, size=(64, 96)):
    return np.full((frames, *size, *np.shape(colour)), colour, np.uint8)


def bundle(folder, frames=5, size=(64, 96), seed=0, caption="A robot.", fps=16, **layers):
    """A window of random layers, or of the given ones. Returns the layers."""
    folder = Path(folder)
    layers = {
        "target": noise(frames, *size, 3, seed=seed),
        "depth": noise(frames, *size, seed=seed + 1),
        "seg": noise(frames, *size, seed=seed + 2, below=9),
        "normal": noise(frames, *size, 3, seed=seed + 3),
        "mask": noise(frames, *size, seed=seed + 4, below=2) * 255,
        "plate": noise(*size, 3, seed=seed + 5),
    } | layers
    names = {"target": "target.mkv", "depth": "control_depth.mkv", "seg": "control_seg.mkv", "mask": "fg_mask.mkv"}
    for layer, name in names.items():
        if layers[layer] is not None:
            encode(folder / name, layers[layer], fps=fps)
    encode(
        folder / "control_normal.mp4", layers["normal"], "libx264rgb", "rgb24", fps, {"qp": "0", "preset": "ultrafast"}
    )
    if layers["plate"] is not None:
        Image.fromarray(layers["plate"]).save(folder / "ref_plate.png")
    (folder / "caption.txt").write_text(caption, encoding="utf-8")
    (folder / "sample.json").write_text(json.dumps({"frame_range": [10, 10 + frames], "other": "allowed"}))
    return layers


def window(episode="ep0", number=0, root="data"):
    return Path(root) / episode / "vace" / f"window_{number}"


BUNDLES = ["data=bundles", "data.root=data"]
