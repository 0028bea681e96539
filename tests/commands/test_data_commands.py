"""`plates`, `check` and `bundle`."""

import csv
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support.cli import QUICK, inputs, plates, run_in, train
from tests.support.media import BUNDLES, bundle, decode, encode, flat, noise, window


def test_plates_are_lossless_and_are_a_pairs_dataset():
    bundle(window(), size=(70, 130), caption='=SUM(1), "quoted"')
    run_in("out", "plates", *BUNDLES, "augment=none")
    expected, folder = plates(*BUNDLES), Path("out/plates/ep0/vace/window_0")
    assert np.array_equal(decode(folder / "control.mkv"), expected.control)
    assert np.array_equal(decode(folder / "target.mkv"), expected.target)
    assert np.array_equal(decode(folder / "fg_mask.mkv", "gray"), expected.fg_mask)
    assert np.array_equal(Image.open(folder / "reference.png"), expected.references[0])
    (row,) = csv.DictReader(Path("out/plates/metadata.csv").read_text().splitlines())
    assert row["vace_video"] == "ep0/vace/window_0/control.mkv" and not row["prompt"].startswith("=")
    again = plates("data=pairs", "data.root=out/plates")
    assert np.array_equal(again.control, expected.control) and again.caption == expected.caption


def test_check_lists_every_fault_and_warning_and_keeps_text_as_text():
    good = bundle(window("<i>good"), frames=9, caption="<script>alert(1)</script>")
    bundle(window("twin"), frames=9, seed=9, target=good["target"], caption="word " * 200)
    bundle(window("twin", 1), frames=5, target=flat((0, 0, 0)), mask=flat(0), caption=" ", fps=30)
    bundle(window("bad"), seg=flat(9))
    (window("bad") / "caption.txt").unlink()
    text = run_in("out", "check", *BUNDLES, status=1).text
    page = Path("out/report.html").read_text()
    for phrase in (
        "holds id 9", "has no caption.txt", "30 fps", "empty mask", "empty caption", "1000 tokens",
        "5 black frames", "frozen for 5", "duplicate", "fewer than a batch", "5 frames of 96x64",
    ):  # fmt: skip
        assert phrase in text and phrase in page
    assert "<script>" not in page and "<i>" not in page and "&lt;script&gt;" in page
    assert page.count("data:image/jpeg") == 3
    assert "4 of its 9 frames are repeats" in run_in("out", "check", *BUNDLES, "frames.count=9", status=1).text


def test_check_passes_clean_data_without_a_warning():
    bundle(window())
    assert "only one episode" in run_in("out", "check", *BUNDLES).text
    bundle(window("other"), seed=9)
    assert "0 faults, 0 warnings" in run_in("out", "check", *BUNDLES, "trainer.batch_size=1").text


FRAMES, SIZE = 12, (96, 128)
# A blend of red and green is close to the olive.
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (128, 128, 0)], np.uint8)
IDS = np.zeros((FRAMES, *SIZE), np.uint8)
for frame in range(FRAMES):
    IDS[frame, 11:51, 9 + frame : 50 + frame], IDS[frame, 11:51, 50 + frame : 81 + frame] = 1, 2
    IDS[frame, 65:85, 20:45] = 3 * (frame > 6)
RAMP = np.broadcast_to(np.linspace(40, 220, SIZE[0]).astype(np.uint8)[:, None], (FRAMES, *SIZE))


def cut(*words, status=0):
    encode("rgb.mp4", noise(FRAMES, 6, 8, 3).repeat(16, 1).repeat(16, 2), "libx264")
    encode("depth.mp4", np.stack([RAMP, RAMP + 2, RAMP], -1), "libx264")
    given = [
        "rgb=rgb.mp4",
        "depth=depth.mp4",
        "caption=Un robot, à gauche.",
        "out=data",
        "bundle.window=5",
        "bundle.hop=4",
    ]
    return run_in("run", "bundle", *given, *words, status=status).text


def joined(name):
    windows = [decode(path, "gray") for path in sorted(Path("data").rglob(name))]
    return np.concatenate([windows[0][:4], windows[1][:3], windows[2]])


def test_lossy_footage_becomes_valid_bundles_with_ids_that_stay_the_same():
    encode("seg.mp4", COLOURS[IDS], "libx264")
    text = cut("seg=seg.mp4", "bundle.colours=robot:#FF0000")
    ids = joined("control_seg.mkv")
    assert (ids == IDS).mean() > 0.995 and not (ids[:, :55] == 3).any() and "#ff0000" in text
    assert np.abs(joined("control_depth.mkv").astype(int) - RAMP).max() <= 5
    assert np.array_equal(joined("fg_mask.mkv") > 0, ids > 0)
    assert [(clip.frames, clip.caption) for clip in inputs(*BUNDLES).clips] == [(5, "Un robot, à gauche.")] * 3
    right, up, towards = np.median(plates(*BUNDLES, "control=normal").control, (0, 1, 2))
    assert abs(right - 128) < 6 and up > 190 and towards > 170  # a floor, seen from above
    before = {path: path.read_bytes() for path in Path("data").rglob("*.*")}
    assert "nothing is overwritten" in cut(status=1)
    assert before == {path: path.read_bytes() for path in Path("data").rglob("*.*")}


def test_a_colour_keeps_its_id_in_later_episodes():
    encode("seg.mp4", COLOURS[IDS], "libx264")
    cut("seg=seg.mp4", "bundle.episode=first", "bundle.colours=robot:ff0000")
    encode("seg.mp4", np.where(IDS[..., None] == 2, np.uint8((0, 0, 255)), COLOURS[IDS]), "libx264")
    cut("seg=seg.mp4", "bundle.episode=second")
    shutil.rmtree("data/first")
    assert (joined("control_seg.mkv") == np.array([0, 1, 4, 3])[IDS]).mean() > 0.995


def test_indexed_images_keep_their_ids():
    Path("seg").mkdir()
    for frame in range(FRAMES):
        image = Image.fromarray(IDS[frame])
        image.putpalette([0, 0, 0, 0, 128, 0, 128, 0, 0, 0, 0, 128])
        image.save(f"seg/{frame}.png")
    cut("seg=seg", "mask=seg")
    assert np.array_equal(joined("control_seg.mkv"), IDS) and np.array_equal(joined("fg_mask.mkv") > 0, IDS > 0)


def test_numbered_images_with_metric_depth_and_raw_ids():
    for name in ("depth", "seg"):
        Path(name).mkdir()
        Path(name, "._1.png").write_bytes(b"litter")
    for frame in range(FRAMES):
        cv2.imwrite(f"depth/f{frame}.PNG", np.full(SIZE, 1000 * (frame + 1), np.uint16))
        cv2.imwrite(f"seg/{frame}.png", IDS[frame] * 4)
    assert "data.max_seg_id=12" in cut("depth=depth", "seg=seg")
    assert np.array_equal(joined("control_seg.mkv"), IDS * 4)
    expected = np.round(1 + 254 * (1 / np.arange(1, 13) - 1 / 12) / (1 - 1 / 12))
    assert joined("control_depth.mkv")[:, 0, 0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("word", "frames", "cause"),
    [
        ("seg=odd.mp4", IDS, "mixed them up"),
        ("depth=odd.mp4", COLOURS[IDS], "is in colour"),
        ("mask=odd.mp4", IDS[:9] * 80, "has 9 frames, but rgb.mp4 has 12"),
        ("bundle.colours=1:0000ff", COLOURS[IDS], "doesn't hold"),
    ],
)
def test_footage_that_would_be_guessed_at_is_refused_and_nothing_is_written(word, frames, cause):
    encode("odd.mp4", frames, "libx264")
    assert cause in cut(word, *["seg=odd.mp4"] * ("colours" in word), status=1)
    assert not list(Path("data").glob("*"))


REAL = {
    "bundles": ["data=bundles"],
    "scenes": ["data=scenes", "control=warp"],
    "captures": ["data=captures", "data.reference_frame=random"],
    "footage": ["data=pairs", "size=buckets"],
}


@pytest.mark.long
@pytest.mark.parametrize("folder", REAL)
def test_real_data_checks_and_trains(real, folder):
    words = [*REAL[folder], f"data.root={real / folder}"]
    assert " 0 faults" in run_in("check", "check", *words).text
    assert (train("run", *words, *QUICK).folder / "adapter.safetensors").exists()


@pytest.mark.long
def test_real_footage_goes_through_bundle_and_trains(real):
    layers = {"rgb": "", "depth": "_depth", "seg": "_seg", "mask": "_mask"}
    given = [f"{name}={shutil.copy(real / f'footage/handover{end}.mp4', '.')}" for name, end in layers.items()]
    text = run_in("cut", "bundle", *given, "caption=Two hands.", "out=data", "bundle.window=9", "bundle.hop=112").text
    limit = [word for word in text.split() if word.startswith("data.max_seg_id")]
    assert (train("run", *BUNDLES, *QUICK, *limit).folder / "adapter.safetensors").exists()
