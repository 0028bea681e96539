"""Loose footage that `vacetune bundle` could misread in silence."""

from pathlib import Path

import numpy as np
import OpenEXR
import pytest
from PIL import Image

from tests.support import awkward
from tests.support.cli import run_in
from tests.support.media import decode

BOXES = np.array([awkward.box(t) for t in range(awkward.FRAMES)])
METRES = np.array([awkward.metres(t) for t in range(awkward.FRAMES)])


def cut(write, *words, status=0):
    write(Path())
    given = {path.stem: path for name in ("rgb", "depth", "seg", "mask") for path in Path().glob(f"{name}*")}
    words = [*(f"{name}={path}" for name, path in given.items()), "caption=A box.", "out=data", *words]
    return run_in("run", "bundle", *words, status=status).text


def written(name):
    return decode(next(Path("data").rglob(name)), "gray")


def test_clean_footage_gets_no_warning():
    awkward.images(Path("mask"), BOXES * np.uint8(255))
    assert "Warning" not in cut(awkward.footage, "bundle.window=9")


@pytest.mark.parametrize("stored", ["images", "mov", "webm", "still"])
def test_a_matte_in_alpha_is_the_mask(stored):
    rgba = [np.dstack([rgb, box * np.uint8(255)]) for rgb, box in zip(awkward.colours(), BOXES, strict=True)]
    if stored == "images":
        awkward.images(Path("mask"), rgba)
    elif stored == "still":
        Image.fromarray(rgba[0]).save("mask.png")
    else:
        awkward.video(
            Path(f"mask.{stored}"),
            rgba,
            *{"mov": ("qtrle", "argb"), "webm": ("libvpx-vp9", "yuva420p")}[stored],
            "rgba",
        )
    cut(awkward.footage)
    assert ((written("fg_mask.mkv") > 0) == (BOXES[:1] if stored == "still" else BOXES)).mean() > 0.999


@pytest.mark.parametrize("kind", ["metric", "inverse"])
def test_a_few_bad_pixels_do_not_move_the_range_of_depth(kind):
    clean = (METRES * 1000 if kind == "metric" else 3000 / METRES).astype(np.uint16)
    bad = clean.copy()
    bad[7, 40, 80:85], bad[2, 5, 5] = 20, 65000
    awkward.video(Path("rgb.mp4"), awkward.colours())
    cut(lambda out: awkward.images(out / "depth", bad), f"bundle.depth_kind={kind}")
    expected = 1 + 254 * (1 / METRES - 0.5) / 1.5 if kind == "metric" else 255 * 0.5 / METRES
    assert np.abs(written("control_depth.mkv") - expected)[bad == clean].max() < 1


def test_disparity_that_is_read_as_metric_is_noticed():
    assert any(
        "behind" in line and "bundle.depth_kind" in line and line.startswith("Warning")
        for line in cut(awkward.disparity_16bit).splitlines()
    )
    assert "behind" not in cut(lambda _: None, "bundle.depth_kind=inverse", "bundle.episode=right")


def exr_folder(channels):
    def write():
        Path("depth").mkdir()
        for t, frame in enumerate(METRES):
            OpenEXR.File({"type": OpenEXR.scanlineimage}, dict.fromkeys(channels, frame)).write(f"depth/{t}.exr")

    return write


def npz_folder():
    Path("depth").mkdir()
    for t, frame in enumerate(METRES):
        np.savez(f"depth/{t}.npz", frame[..., None])


DEPTH_FILES = {
    "one npy": lambda: np.save("depth.npy", METRES[:, None].astype(np.float16)),
    "one npz": lambda: np.savez_compressed("depth.npz", depths=METRES, intrinsics=np.eye(3)),
    "npz frames": npz_folder,
    "exr in Z": exr_folder(["Z"]),
    "exr in a layer": exr_folder(["ViewLayer.Depth.Z", "ViewLayer.Combined.R"]),
    "exr as RGB": exr_folder("RGB"),
}


@pytest.mark.parametrize("form", DEPTH_FILES)
def test_depth_is_read_from_arrays(form):
    DEPTH_FILES[form]()
    cut(lambda out: awkward.images(out / "rgb", awkward.colours()))
    assert np.abs(written("control_depth.mkv") - (1 + 254 * (1 / METRES - 0.5) / 1.5)).max() < 1


def test_infinite_depth_in_npy_frames_is_invalid():
    cut(awkward.npy_depth)
    depth = written("control_depth.mkv")
    assert depth[0, 30, 24] == 255 and not depth[:, :6].any()


def test_arrays_of_objects_and_of_unknown_names_are_refused():
    awkward.video(Path("rgb.mp4"), awkward.colours())
    np.save("depth.npy", np.array([{}], object))
    assert "not a whole .npy file of numbers" in cut(lambda _: None, status=1)
    Path("depth.npy").unlink()
    assert "holds a, b" in cut(lambda _: np.savez("depth.npz", a=METRES, b=METRES), status=1)


def test_lossless_colours_never_merge():
    assert "merged" not in cut(awkward.many_ids)
    cells = awkward.X // 8 + 12 * (awkward.Y // 11)
    assert len(set(zip(cells.ravel(), written("control_seg.mkv")[0].ravel(), strict=True))) == 72
    assert len(np.unique(written("control_seg.mkv"))) == 72


def test_lossy_colours_that_merge_are_named():
    frames = [np.where((awkward.X < 48)[..., None], (200, 0, 0), (184, 0, 0)).astype(np.uint8)] * awkward.FRAMES
    awkward.video(Path("seg.mp4"), frames)
    assert "That merged 1 colour into others: #" in cut(awkward.footage)


def test_hard_cuts_are_named():
    assert "2 hard cuts, at frame 9, 18." in cut(awkward.hard_cuts)


def test_flat_depth_and_stray_files_are_noticed():
    awkward.video(Path("rgb.mp4"), awkward.colours())
    awkward.images(Path("depth"), [(2 * frame).astype(np.uint8) for frame in METRES])
    Path("depth/0009.pfm").touch()
    text = cut(lambda _: None)
    assert "nearly flat" in text and "left out: 0009.pfm" in text
