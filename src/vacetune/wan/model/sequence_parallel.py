"""Splitting one sample's tokens among several ranks, by the method of DeepSpeed Ulysses.

Each rank holds a contiguous shard of the tokens, which is all that any layer but self-attention needs. For that one,
the ranks exchange their shards so that each has all the tokens of a few heads, and afterwards they exchange them back.
Shards of the tokens and of the heads may be unequal or empty, so nothing is padded or masked.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

from vacetune.distributed.ranks import Ranks
from vacetune.wan.model.attention import Kernels, attend


def shard_sizes(count: int, parts: int) -> list[int]:
    """Returns the sizes of `parts` shards that add up to `count`, as equal as they can be, the larger ones first."""
    return [count // parts + (part < count % parts) for part in range(parts)]


class TokenSplit:
    """The way one pass's tokens are sharded over a sequence group. This base class is for one rank, which has all."""

    def own(self, tokens: Tensor, dim: int = 1) -> Tensor:
        """Returns this rank's shard of a tensor that has all the tokens along `dim`."""
        return tokens

    def joined(self, own: Tensor) -> Tensor:
        """Returns B x all tokens x width, gathered from each rank's shard. Every rank of the group must call it."""
        return own

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: int, kernels: Kernels) -> Tensor:
        """Returns self-attention over all tokens, for this rank's shard. Every rank of the group must call it.

        `q`, `k`, `v` and the result are B x this rank's tokens x width. `heads` counts the heads of all ranks.
        """
        return attend(q, k, v, heads, kernels)


def token_split(tokens: int, group: Ranks) -> TokenSplit:
    """Returns the split of a sequence of `tokens` tokens over the ranks of `group`."""
    if group.world_size == 1:
        return TokenSplit()
    return _ShardedTokens(shard_sizes(tokens, group.world_size), group.rank, group.device_group)


class _ShardedTokens(TokenSplit):
    """A split over several ranks. `lengths` has each rank's token count, and `place` is this rank's index in it."""

    def __init__(self, lengths: list[int], place: int, group: Any) -> None:
        self._lengths, self._place, self._group = lengths, place, group

    def own(self, tokens: Tensor, dim: int = 1) -> Tensor:
        return tokens.split(self._lengths, dim)[self._place]

    def joined(self, own: Tensor) -> Tensor:
        return _Join.apply(own.float(), self)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: int, kernels: Kernels) -> Tensor:
        head_counts, head_width = shard_sizes(heads, len(self._lengths)), q.shape[2] // heads
        widths = [count * head_width for count in head_counts]
        q, k, v = (self._to_own_heads(each, widths) for each in (q, k, v))
        return self._to_own_tokens(attend(q, k, v, head_counts[self._place], kernels), widths)

    def _to_own_heads(self, x: Tensor, widths: list[int]) -> Tensor:
        """Exchanges B x own tokens x width for B x all tokens x own width. `widths` has each rank's own width."""
        batch, own_width = len(x), widths[self._place]
        sent = torch.cat([part.flatten() for part in x.transpose(0, 1).split(widths, dim=2)])
        by_heads, by_tokens = self._sizes(batch, widths)
        received = self._exchange(sent, by_heads, by_tokens)
        return received.view(sum(self._lengths), batch, own_width).transpose(0, 1)

    def _to_own_tokens(self, x: Tensor, widths: list[int]) -> Tensor:
        """Exchanges B x all tokens x own width for B x own tokens x width, which undoes `_to_own_heads`."""
        batch, own_length = len(x), self._lengths[self._place]
        by_heads, by_tokens = self._sizes(batch, widths)
        parts = self._exchange(x.transpose(0, 1).flatten(), by_tokens, by_heads).split(by_heads)
        shaped = [part.view(own_length, batch, width) for part, width in zip(parts, widths, strict=True)]
        return torch.cat([part.transpose(0, 1) for part in shaped], dim=2)

    def _sizes(self, batch: int, widths: list[int]) -> tuple[list[int], list[int]]:
        """Returns the number of values that `_to_own_heads` sends to each rank, and that it receives from each."""
        return (
            [batch * self._lengths[self._place] * width for width in widths],
            [batch * length * widths[self._place] for length in self._lengths],
        )

    def _exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return wait_tensor(all_to_all_single_autograd(values, received, sent, self._group))

    def _gathered(self, own: Tensor) -> Tensor:
        """Returns B x all tokens x width, by sending this rank's shard to every rank."""
        count = len(self._lengths)
        return self._to_own_heads(own.repeat(1, 1, count), [own.shape[2]] * count)


class _Join(torch.autograd.Function):
    """An all-gather of the token shards, for autograd.

    Every rank goes on to compute the same loss, so the backward pass needs no exchange.
    """

    @staticmethod
    def forward(context: Any, own: Tensor, split: _ShardedTokens) -> Tensor:
        context.split = split
        return split._gathered(own).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # A weight's gradient is the sum of those from the shards, but the step takes the mean over all ranks.
        return context.split.own(gradient) * len(context.split._lengths), None
