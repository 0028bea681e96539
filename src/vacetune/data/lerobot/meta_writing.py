"""Writes the `meta` folder of a new dataset. Fields of the source that vacetune doesn't know are kept unchanged."""

import copy
import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vacetune.data.lerobot.metadata import MAX_META_BYTES, episode_tables, json_lines
from vacetune.data.lerobot.selection import Selection
from vacetune.data.lerobot.statistics import BASIC_NAMES, Statistics, column_statistics, image_statistics, pooled
from vacetune.data.lerobot.streams import stream_specs
from vacetune.data.lerobot.tables import open_table
from vacetune.data.media.video import open_video
from vacetune.data.media.video_writer import CRF, PRESET
from vacetune.storage.files import read_json

Row = dict[str, Any]
ByFeature = dict[str, Statistics]


@dataclass(frozen=True)
class Measured:
    """The measurements from which the new dataset's statistics are computed."""

    histograms: Mapping[tuple[int, str], np.ndarray]  # 3 x 256 counts, by episode number and rendered camera
    columns: Mapping[str, list[np.ndarray]]  # by numeric column, a rows x width array for each episode


def write_meta(selection: Selection, folder: Path, measured: Measured) -> None:
    """Writes the episode list, the statistics and `info.json` under `folder`, in the source's format version."""
    meta, version = folder / "meta", selection.source.info.codebase_version
    by_episode = (
        _write_v3_episodes(selection, meta, measured)
        if selection.source.is_v3
        else _write_v2_episodes(selection, meta, measured)
    )
    original = selection.source.root / "meta" / "stats.json"
    if original.exists() or version != "v2.1":
        stored = read_json(original, MAX_META_BYTES) if original.exists() else {}
        _write_json(meta / "stats.json", _dataset_statistics(selection, stored, by_episode, measured))
    _write_json(meta / "info.json", _info(selection, folder))


def _write_v2_episodes(selection: Selection, meta: Path, measured: Measured) -> list[ByFeature]:
    """Writes `episodes.jsonl` and, where needed, `episodes_stats.jsonl`. Returns the statistics in the latter."""
    source = selection.source.root / "meta"
    _write_lines(meta / "episodes.jsonl", _renumbered(selection, source / "episodes.jsonl"))
    if not ((source / "episodes_stats.jsonl").exists() or selection.source.info.codebase_version == "v2.1"):
        return []
    rows = _renumbered(selection, source / "episodes_stats.jsonl")
    for number, row in enumerate(rows):
        row["stats"] = _episode_statistics(selection, number, row.get("stats", {}), measured)
    _write_lines(meta / "episodes_stats.jsonl", rows)
    return [row["stats"] for row in rows]


def _renumbered(selection: Selection, path: Path) -> list[Row]:
    """Returns the selected episodes' rows of a JSON Lines file, with their numbers in the new dataset."""
    stored = {row.get("episode_index"): row for _, row in (json_lines(path) if path.exists() else ())}
    return [stored.get(each.episode_index, {}) | {"episode_index": n} for n, each in enumerate(selection.episodes)]


def _write_v3_episodes(selection: Selection, meta: Path, measured: Measured) -> list[ByFeature]:
    """Writes the table of episodes as one parquet file, and returns each episode's statistics."""
    source, stored, types = selection.source, dict[int, Row](), dict[str, Any]()
    for path in episode_tables(source.root):
        with open_table(path) as file:
            stored |= {row["episode_index"]: row for row in file.read().to_pylist()}
            types |= {field.name: field.type for field in file.schema_arrow}
    starts = [0, *accumulate(episode.length for episode in selection.episodes)]
    specs = {name: {spec["episode"]: spec for spec in stream_specs(source, name, False)} for name in selection.copied}
    gone = tuple(f"{kind}/{name}/" for kind in ("videos", "stats") for name in selection.dropped)
    rows, by_episode = [], []
    for number, episode in enumerate(selection.episodes):
        row = {key: value for key, value in stored[episode.episode_index].items() if not key.startswith(gone)}
        row |= {"episode_index": number, "dataset_from_index": starts[number], "dataset_to_index": starts[number + 1]}
        row |= _file_columns("data", selection.file_numbers(number, "data")) | _file_columns("meta/episodes", (0, 0))
        for name in (*selection.copied, *(name for name in selection.rendered if not selection.is_images(name))):
            spec = specs[name][episode.episode_index] if name in specs else {"first": 0}
            row |= _file_columns(f"videos/{name}", selection.file_numbers(number, f"videos/{name}"))
            if "first" in spec:
                row[f"videos/{name}/from_timestamp"] = spec["first"] / source.info.fps
                row[f"videos/{name}/to_timestamp"] = (spec["first"] + episode.length) / source.info.fps
        by_episode.append(_episode_statistics(selection, number, _statistics_in(row), measured))
        row |= {f"stats/{name}/{key}": value for name, each in by_episode[-1].items() for key, value in each.items()}
        rows.append(row)
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: pa.array([row.get(name) for row in rows], types.get(name)) for name in names})
    (meta / "episodes" / "chunk-000").mkdir(parents=True)
    pq.write_table(table, meta / "episodes" / "chunk-000" / "file-000.parquet")
    return by_episode


def _file_columns(prefix: str, numbers: tuple[int, int]) -> Row:
    return {f"{prefix}/chunk_index": numbers[0], f"{prefix}/file_index": numbers[1]}


def _statistics_in(row: Row) -> ByFeature:
    """Returns a row's `stats/<feature>/<name>` columns as nested dicts."""
    found: ByFeature = {}
    for key, value in row.items():
        if key.startswith("stats/") and value is not None:
            feature, _, name = key.removeprefix("stats/").rpartition("/")
            found.setdefault(feature, {})[name] = value
    return found


def _episode_statistics(selection: Selection, number: int, stored: ByFeature, measured: Measured) -> ByFeature:
    """Returns an episode's `stored` statistics, recomputed for rendered cameras and renumbered columns."""
    found = {name: each for name, each in stored.items() if name not in selection.dropped}
    for name in selection.rendered:
        length = selection.episodes[number].length
        found[name] = image_statistics(measured.histograms[number, name], length, stored.get(name, BASIC_NAMES))
    for name in {"episode_index", "index"} & stored.keys() & measured.columns.keys() if not selection.is_whole else ():
        found[name] = column_statistics(measured.columns[name][number], stored[name])
    return found


def _dataset_statistics(
    selection: Selection, stored: ByFeature, by_episode: list[ByFeature], measured: Measured
) -> ByFeature:
    """Returns the contents of `stats.json`.

    A feature that was not rendered keeps the source's statistics, unless episodes were left out or renumbered.
    """
    found = {name: each for name, each in stored.items() if name not in selection.dropped}
    for name in found if not selection.is_whole else ():
        if name in measured.columns:
            found[name] = column_statistics(np.concatenate(measured.columns[name]), stored[name])
        elif by_episode and all(set(BASIC_NAMES) <= each.get(name, {}).keys() for each in by_episode):
            found[name] = pooled([each[name] for each in by_episode])
    frames = sum(episode.length for episode in selection.episodes)
    for name in selection.rendered:
        histogram = np.sum([measured.histograms[number, name] for number in range(len(selection.episodes))], axis=0)
        found[name] = image_statistics(histogram, frames, stored.get(name, BASIC_NAMES))
    return found


def _info(selection: Selection, folder: Path) -> Row:
    """Returns the contents of `info.json`: the source's, with new features, totals, path templates and splits."""
    info, count, layout = copy.deepcopy(selection.source.stored_info), len(selection.episodes), selection.layout.info
    videos = [name for name in selection.rendered if not selection.is_images(name)]
    for name in selection.dropped:
        del info["features"][name]
    for name in videos:
        feature = info["features"][name]
        _note_encoding(feature.get("info") or feature.get("video_info") or {}, folder / selection.picture_path(0, name))
    totals = {
        "total_videos": count * (len(videos) + len(selection.copied)),
        "total_chunks": -(-count // layout.chunks_size),
        "total_tasks": len(selection.source.tasks),
        "data_path": layout.data_path,
        "video_path": layout.video_path,
    }
    info |= {key: value for key, value in totals.items() if key in info}
    info |= {"total_episodes": count, "total_frames": sum(episode.length for episode in selection.episodes)}
    return info | {"splits": _splits(selection, info.get("splits"))}


def _note_encoding(about: Row, video: Path) -> None:
    """Updates a feature's `info` in place to describe how `video` is encoded. It adds no keys."""
    with open_video(video) as (_, stream):
        ours: Row = {"video.codec": "h264", "video.pix_fmt": stream.pix_fmt, "has_audio": False}
    ours |= {"video.g": 2, "video.crf": CRF, "video.preset": PRESET, "video.extra_options": {}}
    about |= {key: value for key, value in ours.items() if key in about}


def _splits(selection: Selection, stored: Any) -> Row:
    """Returns the new dataset's splits, in which each episode stays in the split that it had in the source.

    Stored splits that don't cover every episode are wrong, and are replaced by a single `train` split.
    """
    indices, splits, covered = [episode.episode_index for episode in selection.episodes], Row(), set[int]()
    for name, text in stored.items() if isinstance(stored, dict) else ():
        if ends := re.fullmatch(r"(\d+):(\d+)", str(text)):
            first, end = (bisect_left(indices, int(each)) for each in ends.groups())
            splits |= {name: f"{first}:{end}"} if first < end else {}
            covered.update(range(first, end))
    return splits if len(covered) == len(indices) else {"train": f"0:{len(indices)}"}


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=4) + "\n")


def _write_lines(path: Path, rows: Iterable[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
