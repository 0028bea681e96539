"""Reads the two stored forms of a Cosmos/GEN3C scene: a folder, and a `.pt` file."""

import pickle
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vacetune.data.media.arrays import read_npz_array, require_small
from vacetune.data.media.inspection import inspect_video
from vacetune.data.media.video import read_frames
from vacetune.data.types import MAX_FRAME_SIDE
from vacetune.errors import UserError
from vacetune.storage.files import files_by_name

if TYPE_CHECKING:
    from torch import Tensor

SCENE_FILES = ("rgb.mp4", "depth.npz", "mask.npz", "camera.npz")


class Scene(NamedTuple):
    """An RGB-D video with its cameras."""

    rgb: "Tensor"  # T x 3 x H x W in [-1, 1]
    depth: "Tensor"  # T x 1 x H x W
    mask: "Tensor"  # T x 1 x H x W; 1 where depth is valid
    w2c: "Tensor"  # T x 4 x 4
    intrinsics: "Tensor"  # T x 3 x 3


class Geometry(NamedTuple):
    """A scene without its colours, as arrays."""

    depth: np.ndarray  # T x H x W
    mask: np.ndarray  # T x H x W
    w2c: np.ndarray  # T x 4 x 4, world to camera
    intrinsics: np.ndarray  # T x 3 x 3, in pixels


def read_scene(path: str | Path) -> Scene:
    """Returns the five float32 tensors of a scene folder or `.pt` file."""
    import torch

    path = Path(path)
    if not path.is_dir():
        return Scene(*(tensor.float().clone() for tensor in read_pt(path)))
    files = {name: path / name for name in SCENE_FILES} | files_by_name(path)
    depth, mask, w2c, intrinsics = (torch.from_numpy(array.astype(np.float32)) for array in read_geometry(files))
    info = inspect_video(files["rgb.mp4"])
    require_shape(files["rgb.mp4"], "frames", (info.frames, *info.size), tuple(depth.shape))
    rgb = torch.from_numpy(np.stack(list(read_frames(files["rgb.mp4"], range(info.frames)))))
    return Scene(rgb.permute(0, 3, 1, 2) / 127.5 - 1, depth[:, None], mask[:, None], w2c, intrinsics)


def read_geometry(files: dict[str, Path]) -> Geometry:
    """Returns a scene folder's arrays, with their shapes checked. `files` gives each path by its usual file name."""
    if missing := [files[name] for name in SCENE_FILES[1:] if not files[name].exists()]:
        raise UserError(f"{missing[0]} is missing. A scene folder needs {', '.join(SCENE_FILES)}.")
    depth = read_npz_array(files["depth.npz"], "depth")
    if depth.ndim != 3 or not depth.size or max(depth.shape[1:]) > MAX_FRAME_SIDE:
        raise UserError(
            f"{files['depth.npz']} has shape {depth.shape}. It must be T x H x W, at most {MAX_FRAME_SIDE} a side."
        )
    others = []
    for file, name, shape in (
        ("mask", "mask", depth.shape[1:]),
        ("camera", "w2c", (4, 4)),
        ("camera", "intrinsics", (3, 3)),
    ):
        others.append(read_npz_array(files[f"{file}.npz"], name))
        require_shape(files[f"{file}.npz"], name, others[-1].shape, (len(depth), *shape))
    return Geometry(depth, *others)


def read_pt(path: Path) -> Scene:
    """Returns the scene in a `.pt` file, in its stored dtypes, and memory-mapped if the file's format allows."""
    import torch

    require_small(path, _unpacked_bytes(path) // len(Scene._fields))
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, IndexError, KeyError):
        raise UserError(
            f"{path} is damaged, or holds more than tensors. Save the five tensors with torch.save."
        ) from None
    if not isinstance(tensors, list | tuple) or len(tensors) != 5 or not all(map(torch.is_tensor, tensors)):
        raise UserError(f"{path} must hold five tensors, in this order: {', '.join(Scene._fields)}.")
    scene = Scene(*(tensor.detach() for tensor in tensors))
    if scene.rgb.ndim != 4 or not scene.rgb.numel() or max(scene.rgb.shape[2:]) > MAX_FRAME_SIDE:
        found = tuple(scene.rgb.shape)
        raise UserError(f"{path} has RGB of shape {found}. It must be T x 3 x H x W, at most {MAX_FRAME_SIDE} a side.")
    frames, _, *size = scene.rgb.shape
    for name, tensor, shape in zip(
        Scene._fields, scene, ((3, *size), (1, *size), (1, *size), (4, 4), (3, 3)), strict=True
    ):
        require_small(path, tensor.numel() * tensor.element_size())
        require_shape(path, name, tuple(tensor.shape), (frames, *shape))
    return scene


def require_shape(path: Path, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Raises `UserError` if the array `name` in a scene's file doesn't have the `expected` shape."""
    if found != expected:
        raise UserError(
            f"{path} has {name} of shape {found}, where the rest of the scene needs {expected}. Export it again."
        )


def _unpacked_bytes(path: Path) -> int:
    """Returns the uncompressed size of a zip archive, or the size of any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile:
        return path.stat().st_size
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path.") from None
