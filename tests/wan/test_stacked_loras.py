from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import mini
from tests.support.cli import run_in, train
from tests.support.media import decode
from tests.support.stock import stock_pipeline
from vacetune.config import load_config
from vacetune.errors import UserError
from vacetune.wan.adapters.stacked_loras import StackedWeights

BASE = mini.files()
DIFFS = {
    "blocks.0.self_attn.q.diff_b": "blocks.0.self_attn.q.bias",
    "blocks.1.norm3.diff": "blocks.1.norm3.weight",
    "blocks.1.self_attn.norm_k.diff": "blocks.1.self_attn.norm_k.weight",
    "blocks.2.diff_m": "blocks.2.modulation",
    "head.modulation.diff": "head.modulation",
    "patch_embedding.diff": "patch_embedding.weight",
}
LAYERS = ["blocks.0.self_attn.q", "blocks.2.ffn.0", "text_embedding.0", "head.head"]


def distilled():
    """As lightx2v names its tensors."""
    generator = torch.Generator().manual_seed(0)
    shapes = {key: BASE.shapes[name] for key, name in DIFFS.items()}
    for layer in LAYERS:
        rows, columns = BASE.shapes[f"{layer}.weight"]
        shapes |= {f"{layer}.lora_down.weight": [2, columns], f"{layer}.lora_up.weight": [rows, 2]}
    return {f"diffusion_model.{key}": torch.randn(shape, generator=generator) / 10 for key, shape in shapes.items()}


def stacked(tensors, *words):
    save_file(tensors, "lora.safetensors")
    config = load_config(*words or ["sampling.loras=lora.safetensors"])
    return StackedWeights(BASE, config.sampling.loras, config.model)


def test_pairs_are_added_as_diffsynth_adds_them_and_diffs_as_they_are():
    tensors = distilled()
    ours, pipe = stacked(tensors, "sampling.loras=[lora.safetensors:0.25,lora.safetensors:0.5]"), stock_pipeline()
    pipe.load_lora(pipe.dit, state_dict={key: each for key, each in tensors.items() if "lora" in key}, alpha=0.75)
    expected = pipe.dit.state_dict() | pipe.vace.state_dict()
    for key, name in DIFFS.items():
        expected[name] = expected[name] + 0.75 * tensors[f"diffusion_model.{key}"]
    assert all(torch.allclose(ours[name], expected[name], atol=1e-6) for name in BASE)
    assert sum(not torch.equal(ours[name], BASE[name]) for name in BASE) == len(DIFFS) + len(LAYERS)


@pytest.mark.parametrize(
    "names",
    [
        ("lora_unet_blocks_0_self_attn_q.lora_down.weight", "lora_unet_blocks_0_self_attn_q.lora_up.weight"),
        ("transformer.blocks.0.attn1.to_q.lora_A.weight", "transformer.blocks.0.attn1.to_q.lora_B.weight"),
    ],
)
def test_other_spellings_and_alpha_are_read(names):
    down, up = (distilled()[f"diffusion_model.{LAYERS[0]}.lora_{part}.weight"] for part in ("down", "up"))
    ours = stacked({names[0]: down, names[1]: up, f"{names[0].split('.lora_')[0]}.alpha": torch.tensor(6.0)})
    assert torch.allclose(ours[f"{LAYERS[0]}.weight"], BASE[f"{LAYERS[0]}.weight"] + 3 * up @ down, atol=1e-6)


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("blocks.0.cross_attn.k_img.diff_b", [144], "such as blocks.0.cross_attn.k_img.diff_b"),
        ("blocks.0.self_attn.q.dora_scale", [144], "match nothing"),
        ("blocks.0.self_attn.q.diff_b", [144], "the same weight as another"),
        ("blocks.1.self_attn.q.lora_down.weight", [2, 144], "no matching lora_down and lora_up"),
        ("blocks.1.self_attn.q.diff_b", [96], "for this size of model"),
    ],
)
def test_a_tensor_that_fits_no_weight_is_an_error(key, shape, message):
    with pytest.raises(UserError, match=message):
        stacked(distilled() | {key: torch.zeros(shape)})


@pytest.mark.long
def test_sampling_with_a_stacked_lora_equals_sampling_from_weights_that_hold_it(finished, demo):
    save_file({name: each.contiguous() for name, each in stacked(distilled()).items()}, "merged.safetensors")
    Path("architectures.json").write_bytes((mini.MINI_FOLDER / "architectures.json").read_bytes())
    assert len(load_file("merged.safetensors")) == len(BASE)
    videos = {}
    for word in ("sampling.loras=lora.safetensors", "model.denoiser_path=merged.safetensors", "sampling.loras=[]"):
        folder = run_in(f"out{len(videos)}", "sample", f"run={finished}", "clips=1", word).folder
        videos[word] = decode(next(folder.rglob("*.mp4"))).tobytes()
    with_lora, merged, without = videos.values()
    assert with_lora == merged != without
    assert "under training" in train("run", *demo, "sampling.loras=lora.safetensors", status=1).text
