"""Other optimizers and the moving average: what they compute, and that they resume."""

import inspect
import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import vacetune as package
from tests.support import mini
from tests.support.cli import adapter, assert_close_run, assert_same_run, column, record, run_in, train, vacetune
from tests.support.media import noise
from tests.support.processes import launch
from vacetune.config import load_config
from vacetune.distributed import joining
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.training import checkpoint_io, optimizer_state
from vacetune.training.optimizer import state_copies, works_on_shards
from vacetune.training.settings import ADAMW_SWITCHES, EmaConfig
from vacetune.training.state import TrainState

NOT_FOR_PLAIN_STEPS = {"Optimizer", "LBFGS", "SparseAdam"}
TORCHS = [
    f"optim._target_=torch.optim.{name}"
    for name, kind in sorted(vars(torch.optim).items())
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name not in NOT_FOR_PLAIN_STEPS
]
EVERY = [*TORCHS, "optim._target_=torch.optim.SGD +optim.momentum=0.9", "+optim.amsgrad=true"]
EVERY.append(f"optim._target_={__name__}.Awkward")


class Awkward(torch.optim.Optimizer):
    """Its state has every form that optimizers in use have, and a part of it comes only with the second step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "scale": 1.0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["scale"] *= 0.9
        self.state["calls"] = calls = self.state.get("calls", 0) + 1
        for weight in group["params"]:
            state = self.state[weight]
            state["last"] = [*state.get("last", [])[-1:], weight.grad.to(torch.bfloat16)]
            state["ratio"] = (state.get("ratio", (1.0,))[0] / 3, None)
            weight -= group["lr"] * group["scale"] * (state["last"][0].float() + state["ratio"][0] / calls)


@cache
def optim_of(words):
    return load_config(*words.split()).optim


def small_state(words, ranks):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(a, b, bias="Muon" not in words) for a, b in ((6, 5), (5, 3))))
    optim = optim_of(words)
    if ranks.world_size > 1 and works_on_shards(optim, ranks):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (ranks.world_size,)))
    return TrainState(model, optim, ranks, EmaConfig(decay=0.8))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def go_on(state, last_step):
    """Returns the whole weights and averages."""
    while state.step < last_step:
        state.step += 1
        state.denoiser(torch.randn(4, 6, generator=torch.Generator().manual_seed(state.step))).square().sum().backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        state.ema.update(state.step)
    tensors = [*state.trainable.values(), *state.ema.averages.values()]
    return torch.cat([whole(each).flatten() for each in tensors])


def unbroken_and_resumed(words, ranks, folder):
    state = small_state(words, ranks)
    go_on(state, 3)
    checkpoint_io.save(state, folder, Path(), {})
    saved, resumed = saved_values(state), small_state(words, ranks)
    checkpoint_io.restore(resumed, folder, 3)
    return go_on(state, 7), go_on(resumed, 7), saved


@pytest.mark.parametrize("words", EVERY)
def test_each_optimizer_resumes_bit_for_bit(words):
    assert torch.equal(*unbroken_and_resumed(words, Ranks(), Path("saved"))[:2])


def saved_values(state):
    """All of the weights, their averages and the optimizer's tensors, whole."""
    tensors = state.trainable | {f"ema {name}": each for name, each in state.ema.averages.items()}
    tensors |= optimizer_state.pack(state.optimizer, state.trainable)[1]
    return {name: whole(each).detach().clone() for name, each in tensors.items()}


def resume_each_in_shards(_):
    ranks = joining.join(5, "cpu")
    for number, words in enumerate(EVERY):
        unbroken, resumed, saved = unbroken_and_resumed(words, ranks, Path(str(number)))
        assert torch.equal(unbroken, resumed), words
        save_file(saved, f"{number}-{ranks.rank}.safetensors")
    joining.leave()


@pytest.mark.long
def test_each_optimizer_resumes_bit_for_bit_in_shards_and_comes_back_whole_in_one_process():
    launch(ranks=2, main=resume_each_in_shards)
    for number, words in enumerate(EVERY):
        works_whole = "Adafactor" in words or "Rprop" in words  # these use operations that DTensor lacks
        assert checkpoint_io.verified(Path(str(number)))["sharded"] != works_whole, words
        resumed = small_state(words, Ranks())
        checkpoint_io.restore(resumed, Path(str(number)), 3)
        torch.testing.assert_close(saved_values(resumed), load_file(f"{number}-0.safetensors"), rtol=0, atol=0)
        # Muon's updates are worked out in bf16, so their rounding depends on the shards.
        if "Muon" not in words:
            assert torch.allclose(go_on(resumed, 7), go_on(small_state(words, Ranks()), 7), atol=1e-5), words


def test_an_optimizer_gets_the_values_that_are_set_and_its_own_for_the_rest():
    def settings(words):
        return small_state(words, Ranks()).optimizer.defaults

    assert (settings("")["betas"], settings("")["eps"], settings("")["weight_decay"]) == ((0.9, 0.999), 1e-8, 0.01)
    assert settings("optim._target_=torch.optim.Adafactor")["eps"] == (None, 1e-3)
    sgd = settings("optim._target_=torch.optim.SGD +optim.momentum=0.5 optim.weight_decay=0.01 optim.lr=0.3")
    assert (sgd["momentum"], sgd["weight_decay"], sgd["lr"]) == (0.5, 0.01, 0.3)


@pytest.mark.parametrize(("name", "copies"), [("AdamW", 2), ("SGD", 0), ("Adagrad", 1), ("Adafactor", 2 / 64)])
def test_the_memory_plan_counts_the_state_that_the_optimizer_keeps(name, copies):
    assert state_copies(load_config(f"optim._target_=torch.optim.{name}").optim, mini.CPU, False) == copies


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("optim._target_=torch.optim.Adamm", "can't be imported"),
        ("optim._target_=os.getcwd", "not a subclass of torch.optim.Optimizer"),
        ("optim._target_=torch.optim.LBFGS", "can't take a plain step"),
        ("optim._target_=torch.optim.Muon adapter=full", "2D parameters"),
        ("optim._target_=torch.optim.SGD optim.betas=[0.9,0.9]", "optim.betas is not a setting of torch.optim.SGD"),
        ("optim._target_=torch.optim.SGD +optim.momentun=0.9", "Did you mean optim.momentum?"),
        ("+optim.warmup_step=9", "Did you mean optim.warmup_steps?"),
        ("ema.use=true", "needs a run that keeps an average"),
    ],
)
def test_what_cannot_work_is_refused_before_the_data_is_read(words, cause):
    assert cause in train("run", "data=bundles", "data.root=missing", *words.split(), status=1).text


def test_a_key_that_adamw_lacks_is_refused_as_the_config_loads():
    with pytest.raises(UserError, match=r"optim.warmup_step is not a setting. Did you mean optim.warmup_steps\?"):
        load_config("+optim.warmup_step=9")


def test_every_argument_of_adamw_can_be_set():
    optim = load_config("optim.fused=true", *(f"+optim.{name}=false" for name in ADAMW_SWITCHES)).optim
    assert {"params", *optim.arguments} == set(inspect.signature(torch.optim.AdamW).parameters)


@pytest.mark.long
def test_the_average_is_validated_and_exported_and_changes_no_step(demo, finished):
    train("run", *demo, "ema.decay=0.5", "checkpoint.every=1", "checkpoint.keep=6")
    assert column("run", "train/loss") == column(finished, "train/loss")
    steps = [load_file(f"run/checkpoints/step-00000{step}/weights.safetensors") for step in range(1, 7)]
    counts = [0.5 ** (6 - step) for step in range(1, 7)]
    by_hand = {
        name: sum(c * each[name] for c, each in zip(counts, steps, strict=True)) / sum(counts) for name in steps[0]
    }
    scale = record("run")["config"]["adapter"]["alpha"] / 4
    named = {
        f"diffusion_model.{k.replace('.default', '')}": v * (scale if "lora_B" in k else 1) for k, v in by_hand.items()
    }
    assert mini.relative_error(adapter("run"), named) < 1e-6

    losses = {}
    for use in ("null", "false"):
        run_in(f"use-{use}", "evaluate", "run=run", f"ema.use={use}", "long_clips=0", "clips=8")
        losses[use] = json.loads(Path(f"use-{use}", "evaluation.json").read_text())["adapter"]["loss"]
    assert losses["null"] == pytest.approx(column("run", "val/loss")[-1], rel=1e-5)
    assert losses["false"] == pytest.approx(column(finished, "val/loss")[-1], rel=1e-5)
    assert losses["null"] != pytest.approx(losses["false"], rel=1e-3)

    for name, words in {"last": ["run=run", "ema.use=false"], "plain": [f"run={finished}"]}.items():
        vacetune("export", *words, "format=diffsynth", f"out={name}.safetensors")
    assert Path("last.safetensors").read_bytes() == Path("plain.safetensors").read_bytes()
    layers = {"control": noise(5, 64, 96, 3)}
    videos = [package.load(*words).generate(layers) for words in (["run", "ema.use=false"], [finished], ["run"])]
    assert (videos[0] == videos[1]).all() and (videos[0] != videos[2]).any()
    assert "nothing to choose" in vacetune("render", "run=last.safetensors", "ema.use=false", "out=x", status=1).text


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["RMSprop +optim.alpha=0.9", "Adafactor +optim.d=1.5"])
def test_a_sharded_run_with_an_average_and_another_optimizer_resumes_bit_for_bit(demo, optimizer):
    words = [word for word in demo if "adapter" not in word] + ["adapter=full", "ema.decay=0.7", "trainer.steps=4"]
    words += [*f"optim._target_=torch.optim.{optimizer}".split(), "optim.lr=1e-5", "trainer.batch_size=2"]
    text = launch(*words, "hydra.run.dir=unbroken", ranks=2).text
    assert "with FSDP" in text and ("keeps the trained weights whole" in text) == ("Adafactor" in optimizer)
    launch(*words, "hydra.run.dir=run", ranks=2, AT="step 4", ON_RANK=1, DO="SIGKILL", ok=False)
    shutil.copytree("run", "on_one")
    launch("resume=run", ranks=2)
    assert_same_run("run", "unbroken")
    vacetune("train", "resume=on_one")
    alone = train("alone", *words).folder
    for run in ("on_one", "unbroken"):
        assert_close_run(run, alone)
    assert "optim.maximize: None -> True" in train("alone", *words, "+optim.maximize=true", status=1).text
