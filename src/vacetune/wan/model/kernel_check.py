"""Checking an attention kernel's results against plain fp32 arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vacetune.wan.model.kernel_choice import AttentionJob
from vacetune.wan.settings import TEXT_TOKENS, Attention

_QUERIES_AT_ONCE = 2048


def tolerance(job: AttentionJob) -> float:
    """Returns the largest `kernel_error` that is acceptable for the job's dtype.

    It is a few times the dtype's rounding error or, for fp32, that of the TF32 products that a GPU may use.
    """
    return 2e-3 if job.dtype == torch.float32 else 2e-2


def kernel_error(job: AttentionJob, kernel: Attention, with_gradients: bool) -> float:
    """Returns the kernel's largest relative L2 error in any head's output or gradients, or infinity for a NaN.

    It covers both self-attention over the video and cross-attention to the caption.
    """
    errors = []
    for keys in (job.tokens, TEXT_TOKENS):
        inputs = job.inputs(keys)
        found = job.run(kernel, inputs, with_gradients)
        for head in range(job.heads):
            columns = slice(head * job.head_width, (head + 1) * job.head_width)
            expected = _plain_attention([each[0, :, columns] for each in inputs])
            for ours, exact in zip(found, expected, strict=False):
                # On the host, so that the comparison relies on no kernel of the device.
                ours, exact = ours[0, :, columns].float().cpu(), exact.cpu()
                errors.append((ours - exact).norm() / exact.norm())
    return torch.stack(errors).nan_to_num(float("inf"), float("inf")).max().item()


@torch.enable_grad()
def _plain_attention(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns one head's output and the gradients of q, k and v, in fp32. Each input is tokens x head width.

    As in `AttentionJob.run`, q also serves as the output's gradient.
    """
    q, k, v = (each.float().detach().requires_grad_() for each in inputs)
    outputs = []
    for start in range(0, len(q), _QUERIES_AT_ONCE):
        queries = q[start : start + _QUERIES_AT_ONCE]
        output = (queries @ k.T * q.shape[1] ** -0.5).softmax(dim=1) @ v
        output.backward(queries.detach())
        outputs.append(output.detach())
    return [torch.cat(outputs), *(each.grad for each in (q, k, v) if each.grad is not None)]
