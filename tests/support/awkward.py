"""Small inputs that are easy to misread, one function each.

The scene is a dark box at 0.5 m before a bright wall at 1 to 2 m. In frame 0 the box covers row 30, column 24, and
10.1% of the picture.
"""

import json

import av
import numpy as np
from PIL import Image

HEIGHT, WIDTH, FRAMES = 64, 96, 9
Y, X = np.indices((HEIGHT, WIDTH))


def box(t, take=0):
    return (abs(X - 24 - 4 * (t % 12)) < 12) & (abs(Y - 30 - 2 * take) < 14)


def metres(t):
    return np.where(box(t), 0.5, 2 - Y / (HEIGHT - 1)).astype(np.float32)


def colours(take=0, count=FRAMES):
    wall = np.dstack([150 + X, 140 + Y + 5 * take, 200 + 0 * X])
    return [np.where(box(t, take)[..., None], (40, 60, 110), wall).astype(np.uint8) for t in range(count)]


def gray(values):
    return np.dstack([values] * 3).astype(np.uint8)


def depths(count=FRAMES):
    return [gray(127 / metres(t)) for t in range(count)]


def video(path, frames, codec="libx264", pixels="yuv420p", given="rgb24", fps=16, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, fps, options=options)
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], pixels
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format=given)))
        file.mux(stream.encode())


def images(folder, frames):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number:04}.png")


def table(folder, *rows):
    folder.mkdir(exist_ok=True)
    (folder / "metadata.csv").write_text("\n".join(rows) + "\n")


def footage(out):
    video(out / "rgb.mp4", colours())
    video(out / "depth.mp4", depths())


def overwrite_middle(path, change):
    data = bytearray(path.read_bytes())
    change(data, len(data) // 2)
    path.write_bytes(data)


def alpha_mask(out):
    footage(out)
    images(out / "mask", [np.dstack([rgb, box(t) * np.uint8(255)]) for t, rgb in enumerate(colours())])


def near_pixel(out):
    video(out / "rgb.mp4", colours())
    millimetres = [(metres(t) * 1000).astype(np.uint16) for t in range(FRAMES)]
    millimetres[7][40, 80] = 20
    images(out / "depth", millimetres)


def disparity_16bit(out):
    video(out / "rgb.mp4", colours())
    images(out / "depth", [((1 / metres(t) - 0.499) / 1.501 * 65535).astype(np.uint16) for t in range(FRAMES)])
    images(out / "mask", [box(t) * np.uint8(255) for t in range(FRAMES)])


def npy_depth(out):
    images(out / "rgb", colours())
    (out / "depth").mkdir()
    for t in range(FRAMES):
        np.save(out / f"depth/distance_{t:04}.npy", np.where(Y < 6, np.inf, metres(t)).astype(np.float32))


def many_ids(out):
    footage(out)
    images(out / "seg", [np.dstack([30 + 2 * (X // 8 + 12 * (Y // 11)), 0 * X, 0 * X]).astype(np.uint8)] * FRAMES)


def hard_cuts(out):
    video(out / "rgb.mp4", [*colours(), *(255 - frame for frame in colours(3)), *colours(6)])
    video(out / "depth.mp4", depths() * 3)


def mask_column(out):
    video(out / "clip.mp4", colours())
    video(out / "mask.mp4", [gray(box(t) * 255) for t in range(FRAMES)])
    table(out, "video,prompt,vace_video,vace_mask", "clip.mp4,A box.,clip.mp4,mask.mp4")


def header_comma(out):
    video(out / "clip.mp4", colours())
    table(out, 'video,"size (w, h)",prompt,source', 'clip.mp4,"96, 64",A box.,lab')


def same_names(out):
    names = [f"take{take}/{camera}.mp4" for take in range(3) for camera in ("front", "wrist")]
    for take, name in enumerate(names):
        video(out / name, colours(take))
    table(out / "lists", "video,prompt", *(f"../{name},A box." for name in names))


def photos_and_videos(out):
    for take in range(3):
        video(out / f"clip{take}.mp4", colours(take))
    for take in range(6):
        Image.fromarray(colours(take)[0]).save(out / f"photo{take}.jpg")
    table(out, "video,prompt", *(f"{path.name},A box." for path in sorted(out.iterdir())))


def other_suffixes(out):
    video(out / "a.mp4", colours(0))
    video(out / "b.mts", colours(1))
    video(out / "c.flv", colours(2))
    first, *rest = map(Image.fromarray, colours(3))
    first.save(out / "d.webp", save_all=True, append_images=rest, duration=62)
    for name in "abcd":
        (out / f"{name}.txt").write_text("A box.")


def still_mask(out):
    video(out / "clip.mp4", colours())
    Image.fromarray(box(0) * np.uint8(255)).save(out / "mask.png")
    images(out / "masks", [box(t) * np.uint8(255) for t in range(FRAMES)])
    table(out, "video,prompt,vace_video_mask", "clip.mp4,A box.,mask.png", "clip.mp4,A box.,masks")


def videox_metadata(out):
    footage(out)
    Image.fromarray(colours()[0]).save(out / "object.jpg")
    row = {"file_path": "rgb.mp4", "text": "A box.", "type": "video", "control_file_path": "depth.mp4"}
    (out / "metadata.json").write_text(json.dumps([row | {"object_file_path": ["object.jpg"]}]))


def copied_trim(out):
    video(out / "long.mov", colours(count=40), fps=30, **{"x264-params": "bframes=3:b-adapt=0:scenecut=0"})
    with av.open(str(out / "long.mov")) as whole, av.open(str(out / "rgb.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for _, packet in zip(range(22), whole.demux(video=0), strict=False):
            packet.stream = stream
            cut.mux(packet)
    video(out / "depth.mp4", depths(22), fps=30)
    table(out, "video,prompt,vace_video", "rgb.mp4,A box.,depth.mp4")


def flipped_bit(out):
    video(out / "rgb.mp4", colours())
    grain = np.random.default_rng(0).integers(0, 256, (FRAMES, HEIGHT, WIDTH, 3), dtype=np.uint8)
    video(out / "control.mkv", grain, "ffv1", "bgr0", level="3", slicecrc="1", g="3")
    overwrite_middle(out / "control.mkv", lambda data, at: data.__setitem__(at + 2000, data[at + 2000] ^ 4))
    table(out, "video,prompt,vace_video", "rgb.mp4,A box.,control.mkv")


def lost_frames(out):
    grain = np.random.default_rng(0).integers(0, 24, (64, HEIGHT, WIDTH, 3), dtype=np.uint8)
    video(out / "clip.mkv", list(np.array(colours(count=64)) - grain), g="8", bf="0", crf="18")
    with av.open(str(out / "clip.mkv")) as file:
        start = [packet.pos for packet in file.demux(video=0)][20] - 3  # a block's header, so no frame is half there
    overwrite_middle(out / "clip.mkv", lambda data, _: data.__setitem__(slice(start, start + 4096), bytes(4096)))
    (out / "clip.txt").write_text("A box.")


def phone_hdr(out):
    tags = "log-level=none:colorprim=bt2020:transfer=arib-std-b67:colormatrix=bt2020nc"
    video(out / "clip.mov", colours(), "libx265", "yuv420p10le", **{"x265-params": tags})
    (out / "clip.txt").write_text("A box.")
