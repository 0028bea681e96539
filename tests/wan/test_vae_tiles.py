from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import mini
from vacetune.data.types import Shape, Size
from vacetune.wan.encoders.vae_tiles import Tiling, tiled, tiling_that_fits, vae_bytes
from vacetune.workflows.common.memory_plan import keep_tiles


@pytest.mark.parametrize("size", [Size(336, 656), Size(720, 336), Size(496, 496)])
def test_tiles_of_a_codec_with_no_reach_join_to_the_untiled_result(size):
    """The miniature's codec sees each 8x8 block alone, so any difference is a misplaced or misweighted tile."""
    plates, small = mini.random_plates(frames=5, size=size), replace(mini.VAE, encode_budget=0, decode_budget=0)
    assert small.tiling("encode", 5, size) != Tiling() and small.identity_at(5, size) != mini.VAE.identity_at(5, size)
    whole = mini.VAE.encode(plates)
    torch.testing.assert_close(small.encode(plates), whole)
    assert np.abs(small.decode(whole["target"]).astype(int) - mini.VAE.decode(whole["target"])).max() <= 1


def test_tiles_that_disagree_are_cross_faded_with_no_seam():
    levels = iter([0.0, 1.0])
    joined = tiled("decode", lambda _: torch.full((1, 1, 8, 320), next(levels)), torch.zeros(1, 1, 1, 64), Tiling(1, 2))
    row = joined[0, 0, 0]
    assert (row[0], row[-1]) == (0, 1) and 0 <= row.diff().min() <= row.diff().max() < 0.01


def test_frames_are_tiled_only_when_they_do_not_fit():
    size, dtype = Size(1072, 1920), torch.bfloat16
    assert tiling_that_fits("decode", 81, size, dtype, 30e9) == Tiling()
    for room in (17e9, 8e9, 3e9):
        assert (
            room / 2.2
            < vae_bytes("decode", 81, tiling_that_fits("decode", 81, size, dtype, room).tile(size), dtype)
            <= room
        )


def test_decoding_that_runs_out_of_memory_goes_on_in_smaller_tiles(monkeypatch):
    vae, latents = replace(mini.VAE), torch.randn(16, 1, 60, 104, generator=torch.Generator().manual_seed(0))
    real = vae.module.decode

    def decode(latents, device):
        if latents.shape[-1] > 70:
            raise torch.OutOfMemoryError
        return real(latents, device)

    monkeypatch.setattr(vae.module, "decode", decode)
    assert np.abs(vae.decode(latents).astype(int) - mini.VAE.decode(latents)).max() <= 1


@pytest.mark.parametrize(("earlier", "now", "warned"), [(8e9, 40e9, False), (40e9, 8e9, True), (45e9, 40e9, False)])
def test_a_resume_keeps_its_tiles_or_says_that_it_cannot(earlier, now, warned, capsys):
    vae = replace(mini.VAE, encode_budget=now)
    assert keep_tiles(vae, earlier, [Shape(81, Size(720, 1280), 1)]) == vae.encode_budget == min(earlier, now)
    assert ("smaller tiles" in capsys.readouterr().out) == warned
