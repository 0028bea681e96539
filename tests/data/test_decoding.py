import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.media import decode, encode, flat, noise
from vacetune.data.letterbox import White
from vacetune.data.media.inspection import inspect_video
from vacetune.data.media.stills import read_still
from vacetune.data.media.video import read_frames
from vacetune.data.media.video_writer import write_video
from vacetune.data.sources.streams import inspect_streams
from vacetune.data.types import Size
from vacetune.errors import Faults, UserError

ORANGE = (220, 120, 30)
QUIET_X265 = {"x265-params": "log-level=none"}


@pytest.mark.parametrize(
    "how",
    [
        {"codec": "libx264"},
        {"codec": "libx264", "dst_colorspace": "ITU709", "options": {"colorspace": "bt709"}},
        {"codec": "libx264", "dst_color_range": "JPEG", "options": {"color_range": "pc"}},
        {"codec": "libx264", "pix_fmt": "yuv420p10le"},
        {"codec": "libx265", "options": QUIET_X265},
        {"codec": "libsvtav1"},
        {"codec": "libvpx-vp9", "dst_color_range": "JPEG", "options": {"color_range": "pc"}},
    ],
    ids=["h264", "bt709", "full range", "10-bit", "hevc", "av1", "full-range vp9"],
)
def test_colours_survive_each_encoding(how):
    path = encode("a.mp4", flat(ORANGE), **how)
    assert inspect_video(path).frames == 5
    assert np.abs(next(read_frames(path, [2])).astype(int) - ORANGE).max() <= 4


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotation_is_applied(turns):
    frames = noise(2, 32, 48, 3)
    path = encode("a.mp4", frames, "libx264rgb", "rgb24", options={"qp": "0"}, rotation=90 * turns)
    assert np.array_equal(next(read_frames(path, [0])), np.rot90(frames[0], turns))
    assert inspect_video(path).size == np.rot90(frames[0], turns).shape[:2]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("a.mkv", {}),
        ("a.mp4", {"codec": "libx264", "options": {"x264-params": "open-gop=1:keyint=12:bframes=3"}}),
        ("a.mp4", {"codec": "libx265", "options": {"x265-params": "log-level=none:open-gop=1:keyint=12"}}),
        ("a.mp4", {"codec": "libx264", "options": {"g": "10"}, "times": np.cumsum([0.02, 0.11, 0.04] * 70)}),
        ("a.ts", {"codec": "libx264", "options": {"g": "10"}}),
    ],
    ids=["intra", "open gop", "hevc", "variable rate", "no index"],
)
def test_seeking_gives_the_same_frames_as_decoding_from_the_start(name, how):
    path = encode(
        name,
        [np.roll(noise(8, 8, 3).repeat(8, 0).repeat(8, 1), index, 1) // 2 + index // 2 for index in range(210)],
        **how,
    )
    every, info = decode(path), inspect_video(path)
    assert len(info.seek_points) > 3 and bool(info.times) == ("times" in how) and not info.cut_short
    for start in (0, 71, 96, 107, 108, 131, 205):
        indices = [start, start, start + 1, start + 4]
        assert np.array_equal(list(read_frames(path, indices, "rgb", info.seek_points)), every[indices])


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_a_cut_off_video_is_a_fault(name):
    path = encode(name, noise(30, 64, 64, 3), "libx264", muxer={"movflags": "faststart"} if name == "a.mp4" else {})
    os.truncate(path, path.stat().st_size * 2 // 3)
    inspect_streams({"target": path}, faults := Faults())
    assert len(faults.messages) == 1 and name in faults.messages[0]


def test_frames_past_the_limit_are_refused():
    with pytest.raises(UserError, match="limit of 8192"):
        inspect_video(encode("a.mkv", flat(0, 1, (16, 8200))))


@pytest.mark.parametrize("size", [(33, 47), (720, 1280)])
def test_written_videos_keep_their_values(size):
    write_video(Path("a.mkv"), frames := noise(2, *size, 3), 29.97)
    write_video(Path("a.mp4"), flat(ORANGE, 2, size), 16)
    assert np.array_equal(decode("a.mkv"), frames)
    assert np.abs(decode("a.mp4").astype(int) - ORANGE).max() <= 4


def test_stills_in_every_mode():
    Image.fromarray(np.full((4, 6), 0x8080, np.uint16)).save("deep.png")
    assert (read_still(Path("deep.png"))[0] == 128).all()

    palette = Image.new("P", (6, 4), 1)
    palette.putpalette([0, 0, 0, *ORANGE])
    palette.putpixel((0, 0), 0)
    palette.save("palette.png", transparency=0)
    canvas = White(fill=200).apply(*read_still(Path("palette.png")), Size(4, 6))
    assert canvas[0, :2].tolist() == [[200] * 3, list(ORANGE)]

    Image.new("RGBA", (6, 4), (0, 0, 0, 51)).save("rgba.png")
    assert (White(fill=255).apply(*read_still(Path("rgba.png")), Size(4, 6)) == 204).all()

    exif, pixels = Image.Exif(), noise(4, 6, 3)
    exif[274] = 6
    Image.fromarray(pixels).save("turned.png", exif=exif)
    assert np.array_equal(read_still(Path("turned.png"))[0], np.rot90(pixels, -1))


def test_half_a_jpeg_and_a_huge_image_are_refused():
    Image.fromarray(noise(64, 64, 3)).save("half.jpg")
    os.truncate("half.jpg", 1500)
    with pytest.raises(UserError, match="truncated"):
        read_still(Path("half.jpg"))

    Image.new("L", (1, 1)).save("huge.png")
    small = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 12_000, 12_000) + small[24:29]
    Path("huge.png").write_bytes(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    with pytest.raises(UserError, match="megapixels"):
        read_still(Path("huge.png"))
