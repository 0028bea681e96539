"""Reads RGB-D scenes with camera poses, in the Cosmos/GEN3C layout."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import PositiveFloat

from vacetune.data.geometry import (
    PointCloud,
    depth_range,
    full_depth_range,
    inverse_depth_bytes,
    normals_from_depth,
    valid_or_nan,
)
from vacetune.data.sources.base import CaptionedSource
from vacetune.data.sources.scene_files import SCENE_FILES, Geometry, read_geometry, read_pt, require_shape
from vacetune.data.sources.streams import clip_of_streams, inspect_streams, read_stream
from vacetune.data.types import Clip, Entry, Layers, Size
from vacetune.errors import Faults, UserError
from vacetune.notices import notice
from vacetune.storage.files import files_by_name, folders_under


class Scenes(CaptionedSource):
    """A source in which each scene folder or `.pt` file is a clip and an episode."""

    layers = frozenset({"target", "depth", "normal", "kept", "cameras"})
    looks_like = "scene folders (rgb.mp4, depth.npz, mask.npz, camera.npz) and no .pt files"

    fps: PositiveFloat  # for scenes that have no video to give a rate

    def find(self) -> list[Entry]:
        entries = []
        for folder in folders_under(self.root) if self.root.is_dir() else [self.root.parent]:
            beside = files_by_name(folder)
            caption = {"caption.txt": beside["caption.txt"]} if "caption.txt" in beside else {}
            if self.root.is_dir() and any(name in beside for name in SCENE_FILES):
                files = {name: beside.get(name, folder / name) for name in SCENE_FILES}
                if "rgb.mp4" not in beside and (folder / "rgb").is_dir():
                    files["rgb.mp4"] = folder / "rgb"
                entries.append(Entry(self.id_of(folder), self.id_of(folder), files | caption))
                continue
            for path in beside.values():
                if path.suffix.lower() == ".pt" and (self.root.is_dir() or path == self.root):
                    own = {"caption.txt": text} if (text := beside.get(f"{path.stem.lower()}.txt")) else caption
                    entries.append(Entry(self.id_of(path), self.id_of(path), {"pt": path} | own))
        return entries

    def inspect(self, entry: Entry, layers: frozenset[str]) -> list[Clip]:
        files = {role: path for role, path in entry.files.items() if role not in ("caption.txt", "rgb.mp4")}
        depth, mask, w2c, intrinsics = _geometry(files)
        ends = self._depth_range(depth, mask)
        if ends is None:
            raise UserError(
                f"{files.get('depth.npz') or files['pt']} has no valid depth. Its mask must be true where depth is."
            )
        for name, matrices in (("w2c", w2c), ("intrinsics", intrinsics)):
            if not np.isfinite(matrices).all() or not np.linalg.det(matrices.astype(np.float64)).all():
                raise UserError(
                    f"{files.get('camera.npz') or files['pt']} has {name} that can't be inverted. Export it again."
                )
        caption, size = self.caption_of(entry), Size(*depth.shape[1:])
        clip = Clip(entry.id, entry.episode, files, frozenset(), len(depth), size, self.fps, caption)
        if "pt" in files:
            rgb = read_pt(files["pt"]).rgb
            if not all(frame.float().abs().max() <= 1.05 for frame in rgb):
                raise UserError(f"{files['pt']} has RGB outside [-1, 1]. Scale it to that range.")
            clip = replace(clip, layers=frozenset({"target"}))
        elif (video := {"target": entry.files["rgb.mp4"]})["target"].exists() or layers & {"target", "kept"}:
            videos = inspect_streams(video, faults := Faults())
            faults.raise_any()
            clip = clip_of_streams(entry, files | video, videos, caption, (), self.rules)
            clip = clip if videos["target"].form == "video" else replace(clip, fps=self.fps)
            require_shape(video["target"], "frames", (clip.frames, *clip.size), depth.shape)
        derived = layers & {"depth", "normal"} | ({"kept", "vace_mask"} if "kept" in layers else set())
        return [replace(clip, layers=clip.layers | derived, details={**clip.details, "depth_range": ends})]

    def read(self, clip: Clip, layers: frozenset[str], indices: Sequence[int]) -> Iterator[Layers]:
        scene, colours, cloud = _geometry(clip.files), _colours(clip, indices), None
        for index in indices:
            depth = valid_or_nan(scene.depth[index], scene.mask[index] > 0.5)
            frame = {"target": next(colours)} if "target" in layers else {}
            if "depth" in layers:
                frame["depth"] = inverse_depth_bytes(depth, *clip.details["depth_range"])
            if "normal" in layers:
                frame["normal"] = normals_from_depth(depth, scene.intrinsics[index])
            if "kept" in layers:
                cloud = cloud or PointCloud(frame["target"], depth, scene.w2c[index], scene.intrinsics[index])
                frame["kept"], frame["vace_mask"] = cloud.seen_from(scene.w2c[index], scene.intrinsics[index])
            yield frame

    def _depth_range(self, depth: np.ndarray, mask: np.ndarray) -> tuple[float, float] | None:
        """Returns the (near, far) range that scales the scene's T x H x W depth, or None if no depth is valid."""

        def frames() -> Iterator[np.ndarray]:
            return (valid_or_nan(frame, valid > 0.5) for frame, valid in zip(depth, mask, strict=True))

        robust = depth_range(frames())
        if robust and robust[1] < 1.01 * robust[0]:
            notice("has depth that is nearly flat, so there is little to follow. Check its export.")
        return self.rules.depth_range(robust, lambda: full_depth_range(frames()))


def _geometry(files: dict[str, Path]) -> Geometry:
    if "pt" not in files:
        return read_geometry(files)
    _, depth, mask, w2c, intrinsics = read_pt(files["pt"])
    return Geometry(*(tensor.float().numpy() for tensor in (depth[:, 0], mask[:, 0], w2c, intrinsics)))


def _colours(clip: Clip, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Yields the scene's frames at `indices` as H x W x 3 uint8, from either stored form."""
    if "pt" not in clip.files:
        yield from read_stream(clip, "target", indices)
        return
    rgb = read_pt(clip.files["pt"]).rgb
    for index in indices:
        yield ((rgb[index].float() + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
