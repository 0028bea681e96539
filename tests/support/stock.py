"""Stock DiffSynth on the miniature's weights: the oracle. It is built without our loader."""

import json

import numpy as np
import torch
from diffsynth.models import wan_video_dit
from diffsynth.models.wan_video_dit import WanModel
from diffsynth.models.wan_video_text_encoder import HuggingfaceTokenizer, WanTextEncoder
from diffsynth.models.wan_video_vace import VaceWanModel
from diffsynth.pipelines.wan_video import WanVideoPipeline
from PIL import Image
from safetensors.torch import load_file

from vacetune.wan.encoders.patch_codec import PatchCodec
from vacetune.wan.settings import MINI_FOLDER

# The oracle computes in fp32, which the attention packages that DiffSynth would pick up can't do.
wan_video_dit.FLASH_ATTN_3_AVAILABLE = wan_video_dit.FLASH_ATTN_2_AVAILABLE = wan_video_dit.SAGE_ATTN_AVAILABLE = False
SIZES = {
    entry["model_name"]: entry["extra_kwargs"] for entry in json.loads((MINI_FOLDER / "architectures.json").read_text())
}


def stock_denoiser(path=MINI_FOLDER / "diffusion_pytorch_model.safetensors"):
    weights = load_file(path)
    dit, vace = WanModel(**SIZES["wan_video_dit"]), VaceWanModel(**SIZES["wan_video_vace"])
    dit.load_state_dict({name: tensor for name, tensor in weights.items() if not name.startswith("vace")})
    vace.load_state_dict({name: tensor for name, tensor in weights.items() if name.startswith("vace")})
    return dit.requires_grad_(False), vace.requires_grad_(False)


def stock_pipeline(device="cpu"):
    pipe = WanVideoPipeline(device=device, torch_dtype=torch.float32)
    pipe.dit, pipe.vace = stock_denoiser()
    pipe.vae, pipe.text_encoder = PatchCodec(), WanTextEncoder(**SIZES["wan_video_text_encoder"])
    pipe.vae.model.load_state_dict(load_file(MINI_FOLDER / "Wan2.1_VAE.safetensors"))
    pipe.text_encoder.load_state_dict(load_file(MINI_FOLDER / "models_t5_umt5-xxl-enc-bf16.safetensors"))
    pipe.tokenizer = HuggingfaceTokenizer(str(MINI_FOLDER / "google/umt5-xxl"), seq_len=512, clean="whitespace")
    return pipe.eval().requires_grad_(False).to(device)


def images(video):
    return None if video is None else [Image.fromarray(np.asarray(frame)).convert("RGB") for frame in video]


def pipeline_arguments(plates):
    frames, height, width, _ = plates.control.shape
    return {
        "vace_video": images(plates.control),
        "vace_video_mask": images(plates.vace_mask),
        "vace_reference_image": images(plates.references) or None,
        "height": height,
        "width": width,
        "num_frames": frames,
        "tiled": False,
    }


@torch.no_grad()
def stock_inputs(pipe, plates):
    """What DiffSynth's training script hands to its loss."""
    pipe.scheduler.set_timesteps(1000, training=True)
    shared = pipeline_arguments(plates) | {"input_video": images(plates.target), "cfg_scale": 1, "vace_scale": 1}
    inputs = shared | {"rand_device": "cpu", "cfg_merge": False}, {"prompt": plates.caption}, {}
    for unit in pipe.units:
        inputs = pipe.unit_runner(unit, pipe, *inputs)
    return inputs[0] | inputs[1]
