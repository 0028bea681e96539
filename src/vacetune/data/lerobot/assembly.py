"""Completes a dataset around its rendered videos, with the rows, the copied features and the source's other files."""

import io
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, product
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vacetune.console import with_progress
from vacetune.data.lerobot.meta_writing import Measured, write_meta
from vacetune.data.lerobot.selection import Selection
from vacetune.data.lerobot.tables import flat, open_table, rows_by_episode
from vacetune.data.media.video import open_video
from vacetune.storage.files import flush, folders_under, visible_entries
from vacetune.threads import cores, prefetch_map

FramesFile = Callable[[int, str], Path]  # gives the rendered video for an episode's number and a camera


def write_dataset(
    selection: Selection, folder: Path, rendered_file: FramesFile, histogram: Callable[[int, str], np.ndarray]
) -> None:
    """Writes everything that the new dataset needs besides its rendered videos, and flushes it to the disk.

    Args:
        selection: The episodes and features to write.
        folder: The new dataset's root, which already holds the rendered videos.
        rendered_file: Gives the rendered video for an episode's number and a camera.
        histogram: Gives that video's 3 x 256 pixel counts, for the same arguments. It is called on several threads.
    """
    shutil.rmtree(folder / "meta", ignore_errors=True)
    _copy_other_files(selection, folder)
    numbers = range(len(selection.episodes))
    copies = {
        selection.picture_path(number, name): selection.source.picture_file(selection.episodes[number], name)
        for number, name in product(numbers, selection.copied)
    }
    for path, original in copies.items():
        _copy(original, folder / path)
    videos = list(product(numbers, selection.rendered))
    histograms = with_progress(
        "Measuring image statistics", prefetch_map(lambda video: histogram(*video), videos, cores()), len(videos)
    )
    measured = Measured(dict(zip(videos, histograms, strict=True)), _write_rows(selection, folder, rendered_file))
    write_meta(selection, folder, measured)
    for written in folder.rglob("*"):
        flush(written)


def _write_rows(selection: Selection, folder: Path, rendered_file: FramesFile) -> dict[str, list[np.ndarray]]:
    """Writes the data files, and returns each numeric column as a rows x width array for each episode.

    Only `episode_index`, `index` and rendered images differ from the source's rows.
    """
    episodes, files, columns = selection.episodes, defaultdict(list), defaultdict(list)
    starts = [0, *accumulate(episode.length for episode in episodes)]
    for number in range(len(episodes)):
        files[selection.data_path(number)].append(number)
    for path, numbers in files.items():
        original = selection.source.data_file(episodes[numbers[0]])
        with open_table(original) as file:
            source_table, places = file.read(), rows_by_episode(original)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(folder / path, source_table.schema) as writer:
            for number in numbers:
                rows = places[episodes[number].episode_index].rows
                table = _with_column(source_table.slice(rows.start, len(rows)), "episode_index", [number] * len(rows))
                table = _with_column(table, "index", list(range(starts[number], starts[number + 1])))
                for camera in filter(selection.is_images, selection.rendered):
                    cells = zip(table[camera].to_pylist(), _png_files(rendered_file(number, camera)), strict=True)
                    table = _with_column(table, camera, [cell | {"bytes": png} for cell, png in cells])
                writer.write_table(table)
                for name in table.column_names:
                    if (values := _numbers_of(table[name])) is not None:
                        columns[name].append((number, values))
    return {name: [values for _, values in sorted(parts, key=lambda part: part[0])] for name, parts in columns.items()}


def _with_column(table: pa.Table, name: str, values: list[object]) -> pa.Table:
    """Returns the table with new values in a column, in that column's type. A column that it lacks is not added."""
    if name not in table.column_names:
        return table
    field = table.schema.field(name)
    is_a_list = isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    cells = [[value] for value in values] if is_a_list else values
    return table.set_column(table.column_names.index(name), field, pa.array(cells, field.type))


def _png_files(video: Path) -> Iterator[bytes]:
    """Yields each frame of a rendered video as the bytes of a PNG file.

    A PNG video's packets are such files already. Frames in FFV1, which a resumed render may hold, are converted.
    """
    with open_video(video) as (container, stream):
        if stream.codec_context.name == "png":
            yield from (bytes(packet) for packet in container.demux(stream) if packet.size)
            return
        for frame in container.decode(stream):
            frame.to_image().save(png := io.BytesIO(), "PNG")
            yield png.getvalue()


def _numbers_of(column: pa.ChunkedArray) -> np.ndarray | None:
    """Returns a numeric column as a rows x width array, or None for any other column.

    A column of more than 4,096 values a row, such as a depth map, gives None too: it is too large to keep for all
    episodes.
    """
    if pa.types.is_struct(column.type):
        return None
    values = flat(column)
    is_a_table = values.dtype.kind in "fiub" and 0 < values.size <= 4096 * len(column) and not values.size % len(column)
    return values.reshape(len(column), -1).copy() if is_a_table else None


def _copy_other_files(selection: Selection, folder: Path) -> None:
    """Copies the source's files that hold no rows or frames, such as the README, tasks and `meta/modality.json`.

    Some of them, such as `meta/info.json`, are overwritten afterwards.
    """
    source = selection.source
    templates = filter(None, (source.info.data_path, source.info.video_path))
    left_out = {"data", "videos", "images", *(PurePosixPath(template).parts[0] for template in templates)}
    tops = [path for path in visible_entries(source.root) if path.name not in left_out]
    below = [path for top in tops if top.is_dir() for each in folders_under(top) for path in visible_entries(each)]
    for path in (*tops, *below):
        if path.is_file() and not path.is_relative_to(source.root / "meta" / "episodes"):
            _copy(path, folder / path.relative_to(source.root))


def _copy(original: Path, copy: Path) -> None:
    """Copies a file. It makes no link, through which a later edit of the copy would reach the source."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(original, copy)
