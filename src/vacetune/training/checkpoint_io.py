"""One checkpoint folder: safetensors files, and a manifest of their checksums that is written last."""

import os
import shutil
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.storage.files import digest, file_digest, flush, read_json, require_version, write_json
from vacetune.storage.tensors import save_tensors
from vacetune.training.state import TrainState

CHECKPOINT_VERSION = 1
MANIFEST = "manifest.json"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class DamagedCheckpoint(UserError):
    """A checkpoint that is not as it was written."""


def save(state: TrainState, folder: Path, scratch_in: Path, notes: Mapping[str, Any]) -> None:
    """Collective. `folder` appears whole, flushed to the disk, or not at all."""
    ranks, weights = state.ranks, {name: weight.detach() for name, weight in state.trainable.items()}
    moments = {
        f"{name}.{kind}": state.optimizer.state[weight][kind]
        for name, weight in state.trainable.items()
        for kind in _MOMENTS
    }

    # A new name each time: on a network filesystem, another machine may still take an old one for its renamed folder.
    scratch = scratch_in / ranks.run_on_first(lambda: f".saving-{uuid.uuid4().hex}")

    def clear_the_way() -> None:
        for left_over in scratch_in.glob(".saving-*"):
            shutil.rmtree(left_over, ignore_errors=True)
        scratch.mkdir()

    def publish(checksums: dict[str, str]) -> None:
        body = {"step": state.step, "sharded": state.trainable_is_sharded, "files": checksums, **notes}
        write_json(scratch / MANIFEST, {"format_version": CHECKPOINT_VERSION, **body, "checksum": digest(body)})
        folder.parent.mkdir(exist_ok=True)
        scratch.rename(folder)
        flush(folder.parent)

    def write_whole() -> None:
        save_tensors(scratch / "weights.safetensors", weights)
        save_tensors(scratch / "optimizer.safetensors", moments)

    def checksums_of(paths: Sequence[Path]) -> dict[str, str]:
        for path in paths:
            flush(path)
        return {path.name: file_digest(path) for path in paths}

    try:
        ranks.run_on_first(clear_the_way)
        if state.trainable_is_sharded:
            _save_shards(weights | moments, scratch, ranks)
        else:
            ranks.run_on_first(write_whole)
        # Each rank is sure to see at least the file that it wrote.
        seen = {path for paths in ranks.gather(list(scratch.glob("*.safetensors"))) for path in paths}
        shares = ranks.run_on_all(lambda: checksums_of(ranks.shard(sorted(seen))))
        checksums = {name: value for share in shares for name, value in share.items()}
        ranks.run_on_first(lambda: publish(checksums))
    except OSError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise UserError(
            f"The checkpoint {folder} could not be saved: {error.strerror or error}.\n"
            "Earlier checkpoints are untouched. Free some disk space, then resume the run."
        ) from None


def verified(folder: Path) -> dict[str, Any]:
    """The manifest, once every file has matched its checksum."""
    try:
        manifest = read_json(folder / MANIFEST)
        version, checksum = manifest.pop("format_version"), manifest.pop("checksum")
    except (UserError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{folder} is damaged: its {MANIFEST} is missing or can't be read.") from None
    require_version(folder, version, CHECKPOINT_VERSION)
    if checksum != digest(manifest):
        raise DamagedCheckpoint(f"{folder} is damaged: its {MANIFEST} fails its checksum.")
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != expected:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing or fails its checksum.")
    return manifest


def restore(state: TrainState, folder: Path, step: int) -> None:
    """Collective. The checkpoint may come from any number of ranks, sharded or not."""
    tensors: dict[str, Tensor] = {}
    for name, weight in state.trainable.items():
        moments = {kind: torch.zeros_like(weight) for kind in _MOMENTS}
        on_device = state.optimizer.defaults["fused"]
        state.optimizer.state[weight] = {
            "step": torch.tensor(float(step), device=weight.device if on_device else "cpu"),
            **moments,
        }
        tensors |= {name: weight.detach()} | {f"{name}.{kind}": moment for kind, moment in moments.items()}
    _load_into(tensors, folder)
    state.step = step


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The whole trainable tensors, in one process."""
    if not verified(folder)["sharded"]:
        return load_file(folder / "weights.safetensors")
    from torch.distributed.checkpoint import HuggingFaceStorageReader

    stored: dict[str, Any] = HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    weights = {name: torch.empty(each.size) for name, each in stored.items() if not name.endswith(_MOMENTS)}
    _load_into(weights, folder)
    return weights


def _save_shards(tensors: dict[str, Tensor], folder: Path, ranks: Ranks) -> None:
    import torch.distributed.checkpoint as dcp

    # This writer uses safetensors. The default one pickles its metadata.
    writer = dcp.HuggingFaceStorageWriter(os.fspath(folder), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=ranks.cpu_group)
    except dcp.CheckpointException as failure:
        raise OSError(None, str(next(iter(failure.failures.values()))[0])) from None


def _load_into(tensors: dict[str, Tensor], folder: Path) -> None:
    """Each rank reads just its own part of each tensor, from whole files and from shards alike."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(os.fspath(folder)), no_dist=True)
