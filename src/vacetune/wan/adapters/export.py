"""Writing what was learned in the form that each runtime loads."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from vacetune.storage.files import atomic_write, scratch_beside, visible_entries, write_json
from vacetune.storage.tensors import save_tensors
from vacetune.wan.adapters.adapter_file import AdapterWeights
from vacetune.wan.adapters.key_mapping import Runtime, key_for
from vacetune.wan.settings import ModelConfig
from vacetune.wan.weights.files import WeightFiles
from vacetune.wan.weights.folder import ARCHITECTURES, TEXT_ENCODER, TOKENIZER, VAE, ModelFolder
from vacetune.wan.weights.loading import denoiser_files


def export_adapter(adapter_weights: AdapterWeights, runtime: Runtime, out: Path, metadata: dict[str, str]) -> None:
    """Writes only the adapter's tensors to `out`, under the names that the runtime expects."""
    with atomic_write(out) as scratch:
        save_tensors(
            scratch, {key_for(runtime, name): tensor for name, tensor in adapter_weights.tensors.items()}, metadata
        )


def export_single_file(
    adapter_weights: AdapterWeights, folder: ModelFolder, model: ModelConfig, out: Path, metadata: dict[str, str]
) -> None:
    """Writes the entire denoiser with the adapter merged in, as the one safetensors file that ComfyUI loads."""
    files = denoiser_files(folder, model)
    adapter_weights.require_fit(files.shapes)
    with atomic_write(out) as scratch:
        save_tensors(scratch, _merged(adapter_weights, files, files, getattr(torch, model.dtype)), metadata)


def export_merged(results: Sequence[tuple[ModelConfig, AdapterWeights]], folder: ModelFolder, out: Path) -> None:
    """Writes a model folder in the published layout, with the adapters merged in. It appears at `out` atomically.

    `results` pairs each trained expert with its adapter.
    """
    scratch = scratch_beside(out)
    try:
        for model, adapter_weights in results:
            adapter_weights.require_fit(denoiser_files(folder, model).shapes)
        if folder.root and folder.is_published_layout:
            _copy_merged(results, folder, folder.root, scratch, out)
        else:
            _assemble(dict(results), folder, scratch)
        scratch.rename(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _copy_merged(
    results: Sequence[tuple[ModelConfig, AdapterWeights]], folder: ModelFolder, root: Path, scratch: Path, out: Path
) -> None:
    """Copies a folder in the published layout to `scratch`, and rewrites each trained denoiser's shards on the way."""
    rewritten = set()
    for model, adapter_weights in results:
        files = denoiser_files(folder, model)
        for shard in files.paths:
            _save(scratch / shard.relative_to(root), _merged(adapter_weights, files, WeightFiles([shard]), None))
            rewritten.add(shard)
    _copy_rest(root, scratch, rewritten | {out, scratch})


def _assemble(results: Mapping[ModelConfig, AdapterWeights], folder: ModelFolder, scratch: Path) -> None:
    """Writes every part to `scratch` under its published names, from wherever and in whatever spelling it is stored."""
    for model in folder.model.experts:
        files = denoiser_files(folder, model)
        path = scratch / model.denoiser_folder / "diffusion_pytorch_model.safetensors"
        _save(path, _merged(results.get(model, AdapterWeights({})), files, files, None))
    if files.own_architectures:
        write_json(scratch / ARCHITECTURES, files.own_architectures)
    for part, stem in (("vae", VAE), ("text_encoder", TEXT_ENCODER)):
        _save(scratch / f"{stem}.safetensors", WeightFiles.of(folder, part))
    (scratch / TOKENIZER).mkdir(parents=True)
    for number, path in enumerate(folder.files("tokenizer")):
        is_tokenizer_json = number == 0 and path.suffix == ".json"
        shutil.copyfile(path, scratch / TOKENIZER / ("tokenizer.json" if is_tokenizer_json else path.name))


def _save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_tensors(path, tensors, {"format": "pt"})


def _merged(
    adapter_weights: AdapterWeights, files: WeightFiles, names: Iterable[str], dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """Returns the named weights with the adapter merged in, in `dtype` or else each in its stored dtype."""
    return {name: adapter_weights.merged(name, base := files[name]).to(dtype or base.dtype) for name in names}


def _copy_rest(source: Path, destination: Path, left_out: set[Path]) -> None:
    destination.mkdir(exist_ok=True)
    for path in visible_entries(source):
        if path not in left_out and path.is_dir():
            _copy_rest(path, destination / path.name, left_out)
        elif path not in left_out:
            shutil.copyfile(path, destination / path.name)
