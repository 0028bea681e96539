import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import mini
from tests.support.cli import QUICK, column, train, vacetune
from vacetune.wan.batch import Batch
from vacetune.wan.encoders.text import TextEncoder
from vacetune.wan.weights.storage import WeightStorage


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(name in str(operation) for name in ("mm", "attention", "convolution")):
            self.dtypes.add(args[0].dtype)
        return operation(*args, **kwargs or {})


@pytest.mark.long
def test_a_cpu_without_bf16_multiplies_in_fp32_and_stores_bf16(demo, monkeypatch):
    for module in ("wan.weights.storage", "workflows.common.hardware"):
        monkeypatch.setattr(f"vacetune.{module}.has_bf16", lambda device: False)
    storage = WeightStorage(mini.CPU, torch.bfloat16)
    with Products() as products:
        text = train("run", *demo, *QUICK, "model.dtype=bfloat16", "cache.dir=cache").text
    assert torch.float32 in products.dtypes and torch.bfloat16 not in products.dtypes and "no bf16" in text
    exact = train("exact", *demo, *QUICK).folder
    assert column("run", "train/loss") == pytest.approx(column(exact, "train/loss"), rel=0.02)
    encoder = TextEncoder.of(mini.FOLDER, storage)
    encoder.encode("A robot.")
    frozen = [each for each in mini.denoiser(storage=storage).parameters() if not each.requires_grad]
    assert {weight.dtype for weight in (*frozen, *encoder.module.parameters())} == {torch.bfloat16}


@torch.no_grad()
def test_wans_precision_keeps_the_residual_stream_in_fp32_and_is_closer_to_fp32(monkeypatch):
    monkeypatch.setattr("vacetune.wan.weights.storage.has_bf16", lambda device: True)
    batch, streams = Batch.of([mini.sample_of(mini.random_plates())]), []

    def prediction(dtype, wan_precision):
        model = mini.denoiser(storage=WeightStorage(mini.CPU, dtype, wan_precision=wan_precision))
        model.blocks[-1].register_forward_hook(lambda block, inputs, outputs: streams.append(outputs[0].dtype))
        return model(batch.noise, torch.tensor([612.5]), batch.text, batch.context).float()

    exact, plain = prediction(torch.float32, False), prediction(torch.bfloat16, False)
    with Products() as products:
        wans = prediction(torch.bfloat16, True)
    assert streams == [torch.float32, torch.bfloat16, torch.float32] and torch.bfloat16 in products.dtypes
    assert (wans - exact).norm() < 0.8 * (plain - exact).norm()


def test_the_precision_of_a_run_cannot_change(finished):
    assert "model.wan_precision" in vacetune("train", f"resume={finished}", "model.wan_precision=true", status=1).text
