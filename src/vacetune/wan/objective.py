"""DiffSynth's flow-matching objective, with a noise level for each sample."""

from functools import cache

import torch
from torch import Tensor

from vacetune.wan.batch import Batch
from vacetune.wan.model.denoiser import Denoiser
from vacetune.wan.settings import ModelConfig
from vacetune.wan.stock import FlowMatchScheduler

_CPU = torch.device("cpu")


@cache
def schedule(device: torch.device = _CPU) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sigmas, timesteps and loss weights of the 1,000 training noise levels, noisiest first."""
    scheduler = FlowMatchScheduler("Wan")
    scheduler.set_timesteps(1000, training=True)
    return scheduler.sigmas.to(device), scheduler.timesteps.to(device), scheduler.linear_timesteps_weights.to(device)


def timestep_indices_of(model: ModelConfig) -> range:
    """Returns the indices in `schedule` of the noise levels at which this model's denoiser works."""
    (lowest, beyond), timesteps = model.timesteps, schedule()[1]
    return range(int((timesteps >= beyond).sum()), int((timesteps >= lowest).sum()))


def squared_errors(denoiser: Denoiser, batch: Batch) -> Tensor:
    """Noises the batch, runs the denoiser, and returns the squared error of the predicted velocity.

    The result is float32, B x (R + T) x H x W, averaged over the channels.
    """
    sigmas, timesteps, _ = schedule(batch.timestep_indices.device)
    sigma, clean = sigmas[batch.timestep_indices].view(-1, 1, 1, 1, 1), batch.clean.float()
    prediction = denoiser(
        (1 - sigma) * clean + sigma * batch.noise, timesteps[batch.timestep_indices], batch.text, batch.context
    )
    return (prediction.float() - (batch.noise - clean)).square().mean(dim=1)


def weighted_mean(errors: Tensor, weights: Tensor) -> Tensor:
    """Returns each sample's weighted mean error, B values. Both arguments are B x (R + T) x H x W."""
    return (errors * weights).sum(dim=(-3, -2, -1)) / weights.sum(dim=(-3, -2, -1))


def training_loss(denoiser: Denoiser, batch: Batch) -> Tensor:
    """Returns the batch's scalar loss: the sum of each sample's mean error times its timestep weight and loss scale."""
    timestep_weights = schedule(batch.timestep_indices.device)[2][batch.timestep_indices]
    return (weighted_mean(squared_errors(denoiser, batch), batch.weights) * timestep_weights * batch.loss_scales).sum()
