"""LeRobot datasets of flat frames, written and read without the code under test."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support.media import decode, encode, flat

TOP, WRIST, SIDE = CAMERAS = [f"observation.images.{name}" for name in ("top", "wrist", "side")]
DEPTH = "observation.images.top_depth"
LEROBOT = ["data=lerobot", "data.root=robot"]
CODES = {"video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5, "video.use_log": True}
QUICKLY = {"preset": "ultrafast", "g": "2", "qp": "0"}


def frames_of(episode, length, camera=0, size=(64, 96)):
    """Red tells the episode, green the frame and blue the camera."""
    return np.concatenate([flat((40 * episode % 256, 5 * at % 256, 100 * camera), 1, size) for at in range(length)])


def metres_of(episode, length):
    """A slope from 1 m on the left, which moves away, with a hole at the top."""
    metres = np.linspace(1, 2, 96) + np.zeros((length, 64, 1)) + episode + 0.05 * np.arange(length)[:, None, None]
    metres[:, :4] = 0
    return metres


def _encode_depth(path, metres):
    share = np.log((np.maximum(metres, 0.01) + 3.5) / 3.51) / np.log(13.5 / 3.51)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path.absolute()), "w") as file:
        stream = file.add_stream("libx265", 30, options={"x265-params": "lossless=1:log-level=none:keyint=2"})
        stream.width, stream.height, stream.pix_fmt = 96, 64, "gray12le"
        for codes in np.round(4095 * share).astype(np.uint16):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(codes, "gray12le")))
        file.mux(stream.encode())


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return {"bytes": stream.getvalue(), "path": None}


def _statistics(values, is_image=False):
    values = (
        np.asarray(values, float).reshape(-1, 3) / 255
        if is_image
        else np.asarray(values, float).reshape(len(values), -1)
    )
    found = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
    return {name: each.reshape((3, 1, 1) if is_image else -1).tolist() for name, each in found.items()}


def dataset(version="v3.0", lengths=(7, 8, 9), cameras=(TOP,), images=False, depth=False, root="robot", late=0):
    root, is_v3, episodes = Path(root), version == "v3.0", range(len(lengths))
    starts = np.cumsum([0, *lengths]).tolist()
    video = {"dtype": "video", "info": {"video.codec": "av1", "video.pix_fmt": "yuv420p", "mine": 1}}
    features = {name: {"dtype": "image"} if images else video for name in cameras}
    features = {
        name: each | {"shape": [64, 96, 3], "names": ["height", "width", "channels"]} for name, each in features.items()
    }
    if depth:
        features[DEPTH] = {
            "dtype": "image" if images else "video",
            "shape": [64, 96, 1],
            "info": {"is_depth_map": True} | CODES,
        }
    kinds = {"timestamp": "float32"} | dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], "int64")
    features["action"] = {"dtype": "float32", "shape": [2], "names": None}
    features |= {name: {"dtype": kind, "shape": [1], "names": None} for name, kind in kinds.items()}
    pictures = {name: [frames_of(e, lengths[e], place) for e in episodes] for place, name in enumerate(cameras)}
    tables, rows, statistics = [], [], []
    for episode, length in enumerate(lengths):
        at = np.arange(length)
        columns = {"timestamp": (at + late) / 30, "frame_index": at, "episode_index": 0 * at + episode}
        columns |= {"index": at + starts[episode], "task_index": 0 * at + episode % 2}
        actions = np.stack([at / 7, 0 * at + episode], axis=1)
        table = {name: pa.array(values.astype(kinds[name])) for name, values in columns.items()}
        table["action"] = pa.array(actions.tolist(), pa.list_(pa.float32(), 2))
        if images:
            kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
            table |= {name: pa.array(map(png, pictures[name][episode]), kind) for name in cameras}
            table |= (
                {DEPTH: pa.array(map(png, (1000 * metres_of(episode, length)).astype("u2")), kind)} if depth else {}
            )
        as_images = {name: {"_type": "Image"} for name, feature in features.items() if feature["dtype"] == "image"}
        tables.append(pa.table(table, metadata={"huggingface": json.dumps({"info": {"features": as_images}})}))
        own = {name: _statistics(values) for name, values in (columns | {"action": actions}).items()}
        own |= {name: _statistics(pictures[name][episode][:, 0, 0], True) for name in cameras}
        statistics.append({name: each | {"count": [length]} for name, each in own.items()})
        rows.append(
            {"episode_index": episode, "tasks": ["valid", f"Task {'AB'[episode % 2]}."], "length": length, "mine": 3}
        )
    templates = {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }
    if is_v3:
        templates["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        templates["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    for group in [list(episodes)] if is_v3 else [[episode] for episode in episodes]:
        places = {"episode_chunk": 0, "chunk_index": 0, "file_index": 0, "episode_index": group[0]}
        _write_table(root / templates["data_path"].format(**places), pa.concat_tables(tables[e] for e in group))
        for name in () if images else cameras:
            path = root / templates["video_path"].format(**places, video_key=name)
            encode(path, np.concatenate([pictures[name][e] for e in group]), "libx264rgb", "rgb24", 30, QUICKLY)
        if depth and not images:
            path = root / templates["video_path"].format(**places, video_key=DEPTH)
            _encode_depth(path, np.concatenate([metres_of(e, lengths[e]) for e in group]))
    tasks = [{"task_index": index, "task": text} for index, text in enumerate(["Task A.", "Task B.", "valid"])]
    (root / "meta").mkdir()
    if is_v3:
        for episode, row in enumerate(rows):
            row |= {"data/chunk_index": 0, "data/file_index": 0}
            row |= {"dataset_from_index": starts[episode], "dataset_to_index": starts[episode + 1]}
            for name in (name for name, feature in features.items() if feature["dtype"] == "video"):
                place = {"chunk_index": 0, "file_index": 0}
                place |= {"from_timestamp": starts[episode] / 30, "to_timestamp": starts[episode + 1] / 30}
                row |= {f"videos/{name}/{key}": value for key, value in place.items()}
            row |= {f"stats/{x}/{key}": value for x, each in statistics[episode].items() for key, value in each.items()}
        _write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(rows))
        _write_table(root / "meta/tasks.parquet", pa.Table.from_pylist(tasks))
    else:
        lines = {"episodes": rows, "tasks": tasks}
        if version == "v2.1":
            lines["episodes_stats"] = [{"episode_index": e, "stats": each} for e, each in enumerate(statistics)]
        for name, values in lines.items():
            (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(value) + "\n" for value in values))
    if version != "v2.1":
        every = pa.concat_tables(tables)
        whole = {name: _statistics(every[name].to_pylist()) for name in ("action", "index")}
        whole |= {name: _statistics(np.concatenate(pictures[name])[:, 0, 0], True) for name in cameras}
        (root / "meta/stats.json").write_text(
            json.dumps({x: each | {"count": [starts[-1]]} for x, each in whole.items()})
        )
    info = {"codebase_version": version, "fps": 30, "features": features, "chunks_size": 1000, "mine": {"a": [1]}}
    info |= {"total_episodes": len(lengths), "total_frames": starts[-1], "total_tasks": 3, "robot_type": None}
    info |= {"splits": {"train": f"0:{len(lengths)}"}} | ({} if is_v3 else {"total_videos": 0, "total_chunks": 1})
    (root / "meta/info.json").write_text(json.dumps(info | templates))
    (root / "meta/modality.json").write_text('{"kept": true}')
    return root


def _write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=max(5, len(table) // 20))


def edit_json(path, change):
    change(value := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(value))


def edit_episodes(change, root="robot"):
    path = Path(root, "meta/episodes/chunk-000/file-000.parquet")
    change(rows := pq.read_table(path).to_pylist())
    pq.write_table(pa.Table.from_pylist(rows), path)


def info_of(root):
    return json.loads(Path(root, "meta/info.json").read_text())


def rows_of(root):
    return pa.concat_tables(map(pq.read_table, sorted(Path(root, "data").rglob("*.parquet"))))


def episodes_of(root):
    """Each episode's row, with its statistics under `stats/FEATURE/NAME` in any version."""
    if info_of(root)["codebase_version"] == "v3.0":
        return pq.read_table(Path(root, "meta/episodes/chunk-000/file-000.parquet")).to_pylist()
    rows = list(map(json.loads, Path(root, "meta/episodes.jsonl").read_text().splitlines()))
    path = Path(root, "meta/episodes_stats.jsonl")
    for row, line in zip(rows, path.read_text().splitlines() if path.exists() else (), strict=False):
        row |= {
            f"stats/{x}/{key}": value for x, each in json.loads(line)["stats"].items() for key, value in each.items()
        }
    return rows


def pictures_of(root, episode, camera):
    info, row = info_of(root), episodes_of(root)[episode]
    if info["features"][camera]["dtype"] == "image":
        cells = [each[camera] for each in rows_of(root).to_pylist() if each["episode_index"] == episode]
        return np.stack([np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in cells])
    places = {key: row.get(f"videos/{camera}/{key}") for key in ("chunk_index", "file_index")}
    path = info["video_path"].format(**places, episode_chunk=0, episode_index=episode, video_key=camera)
    return decode(Path(root, path))[round(info["fps"] * row.get(f"videos/{camera}/from_timestamp", 0)) :][
        : row["length"]
    ]
