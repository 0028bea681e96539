"""Generating latents as DiffSynth's pipeline does, from conditions that are already encoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from diffsynth.diffusion.flow_match import FlowMatchScheduler
from torch import Tensor

from vacetune.wan.batch import Latents, seeded_noise
from vacetune.wan.denoiser import Denoiser
from vacetune.wan.settings import ModelConfig, SamplingConfig


@dataclass(frozen=True)
class Condition:
    """What one video is generated from: its encoded plates, and the embeddings of both prompts."""

    latents: Latents
    text: Tensor
    negative_text: Tensor


@torch.no_grad()
def generate(
    model: ModelConfig,
    denoiser_of: Callable[[ModelConfig], Denoiser],
    conditions: Sequence[Condition],
    settings: SamplingConfig,
    device: torch.device,
    on_step: Callable[[str], None] = lambda note: None,
) -> list[Tensor]:
    """16 x T x H x W for each condition. All pass through one expert before the next is asked for."""
    sigmas, timesteps = FlowMatchScheduler.set_timesteps_wan(settings.steps, shift=settings.shift)
    strides = torch.diff(sigmas, append=torch.zeros(1))
    states = [_first_noise(condition.latents, settings.seed) for condition in conditions]
    for expert in model.experts:
        denoiser, (lowest, beyond) = denoiser_of(expert), expert.timesteps
        for index, condition in enumerate(conditions):
            x, context = states[index].to(device), condition.latents.context()[None].to(device)
            text, negative_text = condition.text[None].to(device), condition.negative_text[None].to(device)
            for timestep, stride in zip(timesteps, strides, strict=True):
                if lowest <= timestep < beyond:
                    velocity = denoiser(x, timestep[None].to(device), text, context).float()
                    if settings.guidance != 1:
                        unguided = denoiser(x, timestep[None].to(device), negative_text, context).float()
                        velocity = unguided + settings.guidance * (velocity - unguided)
                    x = x + velocity * stride
                    on_step("")
            states[index] = x.cpu()
        del denoiser
    return [x[0, :, condition.latents.reference_count :] for x, condition in zip(states, conditions, strict=True)]


def _first_noise(latents: Latents, seed: int) -> Tensor:
    channels, frames, *size = latents.control.shape
    # Rolled as DiffSynth rolls it, so that a seed gives the same video in both.
    return seeded_noise((1, channels, frames + latents.reference_count, *size), seed).roll(latents.reference_count, 2)
