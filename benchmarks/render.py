"""Frames a second of a long render, by DiffSynth's pipeline and by vacetune, on the same weights and steps."""

import argparse
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffsynth.models.wan_video_text_encoder import HuggingfaceTokenizer
from diffsynth.pipelines.wan_video import WanVideoPipeline
from PIL import Image

from benchmarks.contenders import Contender, stock_encoder
from benchmarks.models import CAPTION, Models, our_sections
from benchmarks.step import measure, parse_shape
from vacetune import console
from vacetune.data.types import MID_GREY, Plates, Shape
from vacetune.distributed.devices import set_determinism
from vacetune.distributed.ranks import Ranks
from vacetune.rendering.chain import Appearance, Renderer
from vacetune.rendering.settings import RenderConfig
from vacetune.training.model_setup import attention_job
from vacetune.wan.folder import TOKENIZER
from vacetune.wan.kernel_choice import choose_kernels
from vacetune.wan.loading import load_for_inference
from vacetune.wan.memory import tokens_of
from vacetune.wan.settings import MINI_FOLDER, SamplingConfig
from vacetune.wan.weights import load_weights

WINDOWS, GUIDANCE = 2, 5


def _control(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(shape.frames, *shape.size, 3), dtype=np.uint8)


class _Remembering(torch.nn.Module):
    """A text encoder that has already seen both prompts."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.width = encoder.dim

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return torch.ones(*ids.shape, self.width, dtype=torch.bfloat16, device=ids.device)


def stock(models: Models, shape: Shape, steps: int) -> Contender:
    """One call of the pipeline for each window. It is spared the text encoder, which it would run in each."""
    pipe = WanVideoPipeline(device=models.device, torch_dtype=torch.bfloat16)
    pipe.dit, pipe.vace, weights = models.denoiser_parts()
    for module in (pipe.dit, pipe.vace):
        load_weights(module, {name: weights[name] for name in module.state_dict()}, models.device, torch.bfloat16)
    pipe.vae = stock_encoder(models, "vae")
    pipe.text_encoder = _Remembering(models.weights("text_encoder").empty_module("wan_video_text_encoder"))
    pipe.tokenizer = HuggingfaceTokenizer(str(MINI_FOLDER / TOKENIZER), seq_len=512, clean="whitespace")
    control = [Image.fromarray(frame) for frame in _control(shape)]
    black, white = (Image.new("RGB", shape.size[::-1], colour) for colour in ("black", "white"))
    options = {"num_frames": shape.frames, "num_inference_steps": steps, "cfg_scale": GUIDANCE, "tiled": False}
    options |= shape.size._asdict() | {"vace_reference_image": control[0], "progress_bar_cmd": lambda steps: steps}

    def render() -> None:
        last = Image.new("RGB", shape.size[::-1], (MID_GREY,) * 3)
        for window in range(WINDOWS):
            mask = [black, *[white] * (shape.frames - 1)]
            last = pipe(CAPTION, vace_video=[last, *control[1:]], vace_video_mask=mask, seed=window, **options)[-1]

    return Contender(render)


def ours(models: Models, shape: Shape, steps: int) -> Contender:
    """Deterministic, with the anchor. Its prompts are encoded beforehand too."""
    sections, vae, control = our_sections(models), models.vae(), _control(shape)
    set_determinism(True)
    denoiser = load_for_inference(models.weights("denoiser"), vae.storage, None)
    job = attention_job(denoiser, vae.storage, sections.trainer, tokens_of(shape))
    denoiser.folds_text = job.has_text_bias
    denoiser.use_kernels(choose_kernels(job, "auto", Ranks(device_name=str(models.device)), trains=False))
    sampling = SamplingConfig.model_construct(
        steps=steps, guidance=GUIDANCE, shift=5, solver="euler", control_scale=1, negative_prompt=""
    )
    width = denoiser.text_embedding[0].in_features
    embedding_of = cache(lambda text: torch.ones(len(text) // 3 + 1, width, dtype=torch.bfloat16))
    settings, plates = (
        RenderConfig(overlap=1, anchor=True, match_colour=False),
        Plates(None, control, (), None, None, "", shape.frames),
    )
    assert vae.module  # loaded now, as the pipeline's is

    def render() -> None:
        renderer = Renderer(sections.model, lambda expert: denoiser, vae, embedding_of, sampling, settings)
        list(renderer.windows([plates] * WINDOWS, Appearance(CAPTION, (0,), control[:1], control[0])))

    return Contender(render)


def compare(models: Models, shape: Shape, steps: int, repeats: int = 0) -> float:
    """Print the table, and return our speed against the pipeline's."""
    frames = 1 + WINDOWS * (shape.frames - 1)
    makers = {"DiffSynth's pipeline": stock, "vacetune": ours}
    found = {name: measure(partial(make, steps=steps), models, shape, repeats) for name, make in makers.items()}
    first = next(iter(found.values())).seconds
    rows = [
        (name, f"{each.seconds:.1f}", f"{frames / each.seconds:.3g}", f"{first / each.seconds:.2f}x")
        for name, each in found.items()
    ]
    console.say(f"{models.size}, {WINDOWS} windows of {shape}; {steps} steps at guidance {GUIDANCE}")
    console.table(["", "seconds", "frames/s", "speed"], rows)
    return first / found["vacetune"].seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="a 1.3B model folder; without it the weights are random")
    parser.add_argument("--shape", type=parse_shape, default="9x160x256", help="frames x height x width")
    parser.add_argument("--steps", type=int, default=8, help="of the solver")
    options = parser.parse_args()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    compare(Models("1.3b", device, options.folder), options.shape, options.steps)
