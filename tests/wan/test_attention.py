import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from vacetune.wan.model import attention
from vacetune.wan.model.attention import Kernels, attend


@pytest.mark.parametrize(("batch", "keys", "calls"), [(1, 300, 2), (2, 300, 4), (1, 20, 1), (2, 20, 2)])
def test_split_attention_gives_the_output_and_gradients_of_whole_attention(batch, keys, calls, monkeypatch):
    monkeypatch.setattr(attention, "_FEWEST_QUERIES_TO_SPLIT", 100)
    real, shapes = attention._attention, []
    monkeypatch.setattr(attention, "_attention", lambda q, *rest: shapes.append(q.shape) or real(q, *rest))
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(batch, tokens, 12 * 8, generator=generator).requires_grad_() for tokens in (300, keys, keys)]
    ours = attend(*inputs, 12, Kernels(multiprocessors=128))
    whole = scaled_dot_product_attention(*(each.unflatten(-1, (12, 8)).transpose(1, 2) for each in inputs))
    whole = whole.transpose(1, 2).flatten(2)
    assert len(shapes) == calls and (batch, 300, 12, 8) not in shapes
    torch.testing.assert_close(ours, whole)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, inputs[0].detach()) for out in (ours, whole)))
