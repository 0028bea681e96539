"""`sampling=fast` and `sampling=distilled`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import mini
from tests.support.episodes import episode, manifest, render
from tests.wan.test_sampling import base_model, ours
from vacetune.config import load_config
from vacetune.wan.sampling import Condition, Prompts, generate
from vacetune.wan.skipping import computed_steps
from vacetune.wan.solvers import solver_for


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 120), st.floats(0.01, 1))
def test_the_share_is_kept_and_the_first_step_is_computed(steps, share):
    computed = computed_steps(steps, share)
    assert len(computed) == max(1, int(steps * share)) and 0 in computed and computed <= set(range(steps))


def sampled(velocity_of, *words):
    """The latents, and each pass's expert and timestep, with a formula in place of the model."""
    config, passes = load_config("sampling.steps=30", "sampling.guidance=5", *words), []

    def denoiser_of(expert):
        return lambda x, t, *_: passes.append((getattr(expert, "expert", ""), t.item())) or velocity_of(x, t)

    condition = Condition(mini.latents_of(mini.random_plates()), Prompts(torch.ones(1, 1), torch.ones(1, 1)))
    return generate(config.model, denoiser_of, [condition], config.sampling, mini.CPU)[0], passes


@pytest.mark.parametrize("model", ["vace_1_3b", "vace_fun_a14b"])
def test_fast_halves_the_passes_of_any_model_and_is_exact_for_a_velocity_that_is_linear_in_time(model):
    _, passes = sampled(lambda x, t: torch.randn_like(x), f"model={model}", "sampling=fast")
    full, all_passes = sampled(lambda x, t: torch.ones_like(x) * t / 500, f"model={model}")
    fast, _ = sampled(lambda x, t: torch.ones_like(x) * t / 500, f"model={model}", "sampling=fast")
    assert len(all_passes) == 60 and 28 <= len(passes) <= 30
    assert dict(passes[::-1]) == dict(all_passes[::-1])  # each expert's first step
    torch.testing.assert_close(fast, full, atol=1e-4, rtol=0)


@pytest.mark.long
def test_fast_is_closer_to_the_full_video_than_half_the_steps_are():
    plates, model = mini.random_plates(frames=5), load_config().model
    options = [{"steps": 30}, {"steps": 30, "computed_share": 0.5}, {"steps": 15}]
    full, fast, fewer = (ours(plates, model, base_model, **each).astype(int) for each in options)
    assert 0 < np.abs(fast - full).mean() < np.abs(fewer - full).mean() / 2


def test_distilled_has_lightx2vs_timesteps_and_a_typed_key_overrides_it(capsys):
    sampling = load_config("model=vace_14b", "sampling=distilled", "sampling.loras=[a.safetensors]").sampling
    assert solver_for(sampling).timesteps.tolist() == pytest.approx([1000, 937.5, 833.33, 625], abs=0.01)
    assert sampling.passes == 4 and "Warning" not in capsys.readouterr().out
    assert load_config("sampling.steps=6", "sampling=distilled").sampling.passes == 6
    assert "Warning: sampling=distilled" in capsys.readouterr().out


@pytest.mark.long
def test_a_preset_changes_only_its_own_keys_of_a_stored_run_and_the_manifest_counts_the_passes(continuing):
    stored = load_config(f"run={continuing}").sampling
    assert load_config(f"run={continuing}", "sampling=fast").sampling == stored.replace(computed_share=0.5)
    episode(frames=9)
    render(continuing, "sampling.steps=6", "sampling=fast", "sampling.guidance=2")
    assert "Add sampling.loras" in render(continuing, "sampling=distilled", out="distilled")
    assert (manifest()[0]["passes"], manifest("distilled")[0]["passes"]) == (2 * 3 * 2, 2 * 4)
    assert "computed_share: 0.5 -> 1.0" in render(continuing, "sampling.steps=6", "sampling.guidance=2", status=1)
