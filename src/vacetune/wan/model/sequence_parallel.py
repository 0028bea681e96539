"""Sharing one sample's tokens among several ranks, by the method of DeepSpeed Ulysses.

Each rank holds a stretch of the tokens, which is all that any layer but self-attention needs. For that one, the ranks
exchange their stretches so that each has all the tokens of a few heads, and afterwards they exchange them back.
Stretches and shares of the heads may be unequal or empty, so nothing is padded or masked.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

from vacetune.distributed.ranks import Ranks
from vacetune.wan.model.attention import Kernels, attend


def shares(count: int, parts: int) -> list[int]:
    """As equal as they can be, the larger ones first."""
    return [count // parts + (part < count % parts) for part in range(parts)]


class TokenSplit:
    """How one pass's tokens lie on the ranks of a group. This class is for one rank, which has them all."""

    def own(self, tokens: Tensor, dim: int = 1) -> Tensor:
        """This rank's stretch."""
        return tokens

    def joined(self, own: Tensor) -> Tensor:
        """Collective. B x all tokens x width, from this rank's stretch."""
        return own

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: int, kernels: Kernels) -> Tensor:
        """Collective. Self-attention over all tokens. The arguments and the result are this rank's stretches."""
        return attend(q, k, v, heads, kernels)


def token_split(tokens: int, group: Ranks) -> TokenSplit:
    if group.world_size == 1:
        return TokenSplit()
    return _SharedTokens(shares(tokens, group.world_size), group.rank, group.device_group)


class _SharedTokens(TokenSplit):
    def __init__(self, lengths: list[int], place: int, group: Any) -> None:
        self._lengths, self._place, self._group = lengths, place, group

    def own(self, tokens: Tensor, dim: int = 1) -> Tensor:
        return tokens.split(self._lengths, dim)[self._place]

    def joined(self, own: Tensor) -> Tensor:
        return _Join.apply(own.float(), self)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: int, kernels: Kernels) -> Tensor:
        head_counts, head_width = shares(heads, len(self._lengths)), q.shape[2] // heads
        widths = [count * head_width for count in head_counts]
        q, k, v = (self._to_own_heads(each, widths) for each in (q, k, v))
        return self._to_own_tokens(attend(q, k, v, head_counts[self._place], kernels), widths)

    def _to_own_heads(self, x: Tensor, widths: list[int]) -> Tensor:
        """From B x own tokens x width to B x all tokens x own width."""
        batch, own_width = len(x), widths[self._place]
        sent = torch.cat([part.flatten() for part in x.transpose(0, 1).split(widths, dim=2)])
        by_heads, by_tokens = self._sizes(batch, widths)
        received = self._exchange(sent, by_heads, by_tokens)
        return received.view(sum(self._lengths), batch, own_width).transpose(0, 1)

    def _to_own_tokens(self, x: Tensor, widths: list[int]) -> Tensor:
        """The reverse."""
        batch, own_length = len(x), self._lengths[self._place]
        by_heads, by_tokens = self._sizes(batch, widths)
        parts = self._exchange(x.transpose(0, 1).flatten(), by_tokens, by_heads).split(by_heads)
        shaped = [part.view(own_length, batch, width) for part, width in zip(parts, widths, strict=True)]
        return torch.cat([part.transpose(0, 1) for part in shaped], dim=2)

    def _sizes(self, batch: int, widths: list[int]) -> tuple[list[int], list[int]]:
        """The values in this rank's tokens for each rank's heads, and in each rank's tokens for this one's heads."""
        return (
            [batch * self._lengths[self._place] * width for width in widths],
            [batch * length * widths[self._place] for length in self._lengths],
        )

    def _exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return wait_tensor(all_to_all_single_autograd(values, received, sent, self._group))

    def _gathered(self, own: Tensor) -> Tensor:
        count = len(self._lengths)
        return self._to_own_heads(own.repeat(1, 1, count), [own.shape[2]] * count)


class _Join(torch.autograd.Function):
    """Every rank goes on to compute the same loss, so the backward pass needs no exchange."""

    @staticmethod
    def forward(context: Any, own: Tensor, split: _SharedTokens) -> Tensor:
        context.split = split
        return split._gathered(own).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # A weight's gradient is the sum of those from the stretches, but the step takes the mean over all ranks.
        return context.split.own(gradient) * len(context.split._lengths), None
