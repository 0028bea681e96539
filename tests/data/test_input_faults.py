"""Datasets that could be misread in silence."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import awkward
from tests.support.cli import QUICK, inputs, plates, record, run_in, train
from tests.support.media import BUNDLES, bundle, encode, flat, noise, window
from vacetune.errors import UserError

PAIRS, EDGES = ["data=pairs", "data.root=data"], ["data=pairs", "data.root=data", "control=edges"]
DATA = Path("data")


@pytest.fixture(autouse=True)
def _data_folder():
    DATA.mkdir()


def warnings_of(*words, status=0):
    """`check` and `train` must both give them."""
    texts = [run_in("out", "check", *words, status=status).text, train("run", *words, *QUICK, status=status).text]
    shutil.rmtree("run", ignore_errors=True)
    checked, trained = ({line for line in text.splitlines() if line.startswith("Warning")} for text in texts)
    return "\n".join(checked & trained)


def jsonl(*rows):
    (DATA / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_a_misnamed_mask_column_is_refused():
    awkward.mask_column(DATA)
    assert "Rename it to `vace_video_mask`" in train("run", *PAIRS, status=1).text


def test_unused_columns_and_a_control_that_is_the_target_are_named():
    awkward.footage(DATA)
    awkward.video(DATA / "again.mkv", awkward.colours(), "ffv1", "bgr0")
    row = {"video": "rgb.mp4", "prompt": "A box.", "vace_video": "depth.mp4"}
    jsonl(row, row | {"vace_video": "again.mkv", "weather": "rain"})
    text = warnings_of(*PAIRS)
    assert (
        "`weather`" in text
        and "1 row, first at line 2" in text
        and "rgb_2 has a control that equals its target" in text
    )


def test_a_typo_in_one_row_is_refused():
    awkward.footage(DATA)
    row = {"video": "rgb.mp4", "prompt": "A box."}
    jsonl(row | {"vace_video": "depth.mp4"}, row | {"vace_vidoe": "depth.mp4"})
    with pytest.raises(UserError, match="line 2 has `vace_vidoe`"):
        inputs(*PAIRS)


def test_a_header_is_parsed_as_its_rows_are():
    awkward.header_comma(DATA)
    assert inputs(*EDGES).clips[0].caption == "A box."


def test_different_files_never_share_an_id_or_an_episode():
    awkward.same_names(DATA)
    expected = [f"take{take}/{camera}" for take in range(3) for camera in ("front", "wrist")]
    for words in (["data.root=data/lists"], ["data.metadata=lists/metadata.csv"]):
        assert [(clip.id, clip.episode) for clip in inputs(*EDGES, *words).clips] == [(id, id) for id in expected]
    assert "another camera of the training clip take" in warnings_of(*EDGES, "data.root=data/lists")

    for name in ("a.mp4", "a.mov", "A.mp4"):
        awkward.video(Path("plain", name), awkward.colours())
    clips = inputs(*EDGES, "data.root=plain", "data.caption=A").clips
    assert len({clip.id for clip in clips}) == len({clip.episode for clip in clips}) == 3


def test_takes_that_are_only_numbered_are_not_taken_for_cameras():
    for take in range(6):
        awkward.video(DATA / f"cup_{take}.mp4", awkward.colours(take))
    assert "camera" not in warnings_of(*EDGES, "data.caption=A")


@pytest.mark.long
def test_photos_train_as_one_frame_beside_whole_videos():
    awkward.photos_and_videos(DATA)
    opened = inputs(*EDGES, "model.max_frames=9", "data.val_fraction=0.4")
    assert {(clip.id[:4], len(opened.dataset.plain_recipe(clip).indices)) for clip in opened.clips} == {
        ("clip", 9),
        ("phot", 1),
    }
    assert np.array_equal(
        opened.dataset[opened.dataset.plain_recipe(opened.clips[-1])].target[0], Image.open(DATA / "photo5.jpg")
    )
    train("run", *EDGES, *QUICK, "trainer.steps=6", "data.val_fraction=0.5", "validation.samples=4")


def test_no_video_is_left_out_for_its_container_and_what_is_left_out_is_named():
    awkward.other_suffixes(DATA)
    shutil.copy(DATA / "a.mp4", DATA / "e.take")
    awkward.images(DATA / "frames", awkward.colours())
    for name in ("a.jpg", "photo.png", "bare.png"):
        Image.fromarray(awkward.colours()[0]).save(DATA / name)
    for name in ("e", "frames", "photo", "orphan"):
        (DATA / f"{name}.txt").write_text("A box.")
    found = {clip.id: clip.frames for clip in inputs(*EDGES).clips}
    assert found == dict.fromkeys(["a", "b", "c", "d", "e", "frames"], 9) | {"photo": 1}
    text = warnings_of(*EDGES)
    assert all(name in text for name in ("a.jpg", "bare.png", "orphan.txt")) and text.count("a photo counts only") == 1


def test_a_still_holds_for_the_clip_and_a_folder_is_a_video():
    awkward.still_mask(DATA)
    opened = inputs(*PAIRS, "frames.count=9")
    still, moving = (opened.dataset[opened.dataset.plain_recipe(clip)].vace_mask > 0 for clip in opened.clips)
    assert (still == awkward.box(0)).all() and np.array_equal(moving, [awkward.box(t) for t in range(9)])
    Image.fromarray(flat(0, 1)[0]).save(DATA / "masks/0004.png")
    assert inputs(*PAIRS).clips[1].digest != opened.clips[1].digest


def test_a_bundle_takes_stills_and_folders_too():
    layers = bundle(window(), depth=None, mask=None, target=None)
    awkward.images(window() / "target", target := noise(5, 64, 96, 3))
    Image.fromarray(depth := noise(64, 96)).save(window() / "control_depth.png")
    Image.fromarray(np.dstack([target[0], awkward.box(0) * np.uint8(255)])).save(window() / "fg_mask.png")
    found = plates(*BUNDLES)
    assert np.array_equal(found.target, target) and (found.control[..., 0] == depth).all()
    assert (
        np.array_equal(found.control[..., 2], layers["normal"][..., 2])
        and ((found.fg_mask > 0) == awkward.box(0)).all()
    )


def test_a_pairs_mask_is_read_from_alpha():
    awkward.alpha_mask(DATA)
    awkward.table(DATA, "video,prompt,vace_video_mask", "rgb.mp4,A box.,mask")
    assert np.array_equal(plates(*PAIRS).vace_mask[0] > 0, awkward.box(0))


def test_videox_funs_metadata_is_read_as_it_is(capsys):
    awkward.videox_metadata(DATA)
    (clip,) = inputs(*PAIRS).clips
    assert (clip.caption, clip.layers, [path.name for path in clip.references]) == (
        "A box.",
        {"target", "given"},
        ["object.jpg"],
    )
    assert "Warning" not in capsys.readouterr().out


def test_hdr_is_named():
    awkward.phone_hdr(DATA)
    assert "is HDR (HLG)" in warnings_of(*EDGES)


def test_paths_are_read_as_other_systems_write_them():
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    for folder, shade in (("store", 200), (".", 50)):
        encode(f"{folder}/{composed}.mkv", flat((shade, 0, 0)))
    Path("store/lists/refs").mkdir(parents=True)
    for name in "at":
        Image.fromarray(noise(8, 8, 3)).save(f"store/lists/refs/{name}.png")
    Path("link").symlink_to("store/lists")
    row = f"..\\{decomposed.upper()}.mkv,A," + r""" "['refs\a.png', 'refs\t.png']" """.strip()
    awkward.table(Path("store/lists"), "video,prompt,vace_reference_image", row)
    found = plates("data=pairs", "data.root=link")
    assert found.target[0, 0, 0, 0] == 200 and len(found.references) == 2


def test_lists_and_numbers_in_cells_mean_what_they_say():
    awkward.footage(DATA)
    jsonl(
        {"video": "rgb.mp4", "prompt": ["A box."], "episode": 1}, {"video": "depth.mp4", "prompt": "A", "episode": 1.0}
    )
    assert [(clip.caption, clip.episode) for clip in inputs(*EDGES).clips] == [("A box.", "1"), ("A", "1")]
    jsonl({"video": "rgb.mp4", "prompt": ["A box.", "A crate."]})
    with pytest.raises(UserError, match="several values for its prompt"):
        inputs(*EDGES)


@pytest.mark.long
def test_dangling_links_unused_files_and_inverted_depth_are_named_in_bundles():
    boxes = np.array([awkward.box(t) for t in range(5)])
    for number in range(5):
        bundle(window("a", number), depth=np.where(boxes, 30, 200).astype(np.uint8), mask=boxes * np.uint8(255))
        (window("a", number) / "matte.mkv").touch()
    (DATA / "gone").symlink_to("nowhere")
    text = warnings_of(*BUNDLES)
    assert "gone is a link that leads nowhere" in text and text.count("not used: matte.mkv") == 1
    assert "window_2 and 2 more has depth whose foreground lies behind" in text


@pytest.mark.long
def test_a_flat_control_of_any_kind_is_named():
    bundle(window(), depth=noise(5, 64, 96, below=3), seg=flat(0), target=flat((9, 9, 9)))
    assert "nearly flat" in warnings_of(*BUNDLES, "control=depth")
    bundle(window(), seg=flat(0))
    assert "nearly flat" in run_in("out", "check", *BUNDLES, "control=seg").text
    assert "nearly flat" not in run_in("out", "check", *BUNDLES).text


def test_loose_controls_get_the_advice_to_write_metadata():
    for name in ("orig", "mask"):
        awkward.video(DATA / f"{name}.mp4", awkward.colours())
    assert "write a metadata.csv" in train("run", *PAIRS, status=1).text


def test_a_capture_image_of_any_suffix_is_watched():
    (DATA / "labels").mkdir()
    (DATA / "labels/0.json").write_text(json.dumps({"frame_id": 0, "sim_time": 0, "image": "a.ppm"}))
    digests = set()
    for seed in range(2):
        Image.fromarray(noise(32, 48, 3, seed=seed)).save(DATA / "a.ppm")
        digests.add(inputs("data=captures", "data.root=data").clips[0].digest)
    assert len(digests) == 2


def test_text_that_is_not_utf_8_is_refused_with_its_line():
    (DATA / "metadata.csv").write_bytes("video,prompt\na.mp4,A\nb.mp4,café".encode("latin-1"))
    with pytest.raises(UserError, match="first at line 3"):
        inputs(*PAIRS)


@pytest.mark.long
def test_check_shows_the_split_the_crop_and_the_coverage():
    for episode in "ab":
        bundle(window(episode), frames=40, size=(64, 192), fps=5)
    text = run_in("out", "check", *BUNDLES, "frames=first_n").text
    (held_out,) = record(train("run", *BUNDLES, *QUICK).folder)["data"]["held_out"]
    assert f"Held out: {held_out}\n" in text and "Cropped: 50% of a frame" in text and "span 12% of the frames" in text
    page = Path("out/report.html").read_text()
    assert f"<td>{held_out}</td><td>held out</td><td>40</td><td>50%</td><td>12%</td>" in page
    assert text.count("5 fps") == page.count("5 fps") == 1 and "frames.fps=16" not in text
