import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vacetune as package
from tests.support.cli import QUICK, ROOT, record, run_in, train, vacetune
from tests.support.media import bundle, decode, encode, noise, window
from tests.support.processes import launch


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train optim.lrr=1", "Did you mean optim.lr?"),
        ("train lr=1", "Did you mean optim.lr?"),
        ("train +optim.lrr=1", "Did you mean optim.lr?"),
        ("train +typo=1", "typo is not a setting"),
        ("train size.tier=480", "It goes with size=buckets"),
        ("train data=bundle", "Use one of: bundles, captures"),
        ("train frames.count=16", "Use 13 or 17"),
        ("train size.width=100", "Use 96 or 112"),
        ("train trainer.steps=many", "trainer.steps=many"),
        ("train data=bundles", "data.root is not set"),
        ("train data=bundles data.root=nowhere", "does not exist"),
        ("train data=bundles data.root=", "shell variable"),
        ("train adapter.targets=q,fnn.0", "adapter.targets"),
        ("train optim.lr=1,2", "-m"),
        ("train optim.lr=[1", "can't parse"),
        ("train --lr 1", "key=value"),
        ("train model=vace_1_3b model.path=.", "Wan2.1_VAE.pth is missing"),
        ("train data._target_=os.mkdir", "not a subclass of Source"),
        ("train checkpoint.best_by=val/psnr validation.samples=0", "never measured"),
        ("train run=a", "Did you mean resume=?"),
        ("train resume=.", "not a run folder"),
        ("export run=a", "needs format= and out="),
        ("trian", "not a command"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_no_run_folder(line, message):
    text = vacetune(*line.split(), status=1).text
    assert message in text and len(text.splitlines()) < 9
    assert not list(Path("outputs").glob("*train"))


@pytest.mark.long
@pytest.mark.parametrize(
    "words", [["--help"], ["--version"], ["train", "frames.count=4"], ["plates", "data.episodes=1"]]
)
def test_quick_answers_never_import_torch(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vacetune", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "vacetune.cli" in imported and not imported & {"torch", "wandb"}
    assert done.returncode == ("train" in words)


def test_the_help_lists_commands_and_groups():
    text = vacetune("train", "--help").text
    assert all(word in text for word in ("replay", "vace_fun_a14b", "demo*", "gpu_24gb"))


def test_paths_may_be_typed_bare(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    bundle(window(root="données, [v=2] (x)"))
    vacetune("plates", "data=bundles", "data.root=~/données, [v=2] (x)", "hydra.run.dir=~/résultats,1")
    assert Path("résultats,1/plates/ep0/vace/window_0/control.mkv").exists()


def test_every_public_name_resolves():
    assert all(getattr(package, name).__module__.startswith("vacetune.") for name in package.__all__)


@pytest.mark.long
def test_users_plug_in_a_source_and_an_augmentation_from_their_own_folder():
    shutil.copytree(ROOT / "examples", "mine")
    Path("data").mkdir()
    np.savez("data/a.npz", target=noise(5, 64, 96, 3), depth=noise(5, 64, 96))
    words = ["experiment=my_arrays", "--config-dir", "mine", "data.root=data"]
    run_in("out", "plates", *words, "augment=none")
    assert 30 < len(np.unique(decode("out/plates/a/control.mkv"))) <= 128
    train("run", *words, *QUICK, "validation.every=0", "cache.variants=1")
    assert record("run")["config"]["data"]["_target_"] == "my_plugins.Arrays"
    with Path("mine/my_plugins.py").open("a") as file:
        file.write("# edited\n")
    assert "the code of Arrays differs" in launch("resume=run", "--config-dir", "mine", ok=False).text
    assert "1 clip variant (1 new)" in launch(*words, *QUICK, "validation.every=0", "cache.variants=1").text


@pytest.mark.long
def test_the_wheel_trains_outside_the_checkout(demo):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    (wheel,) = Path().glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target=site", wheel], check=True
    )
    assert Path("site/vacetune/py.typed").exists()
    assert sum(path.stat().st_size for path in Path("site/vacetune/wan/mini").rglob("*")) < 10e6
    command = ["site/bin/vacetune", "train", *demo, "trainer.steps=1", "hydra.run.dir=run"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert "site/vacetune/conf" in Path("run/.hydra/hydra.yaml").read_text() and Path("run/report.html").exists()


def test_each_command_has_its_own_help():
    said = vacetune("export", "--help").text
    assert "vacetune export run=... format=... out=... [partner=...]" in said and "replay" not in said


@pytest.mark.parametrize(
    ("typed", "advice"), [("control=[depth,seg]", "-m control=depth,seg"), ("sampling.prompt=[a,b]", "\"'a','b'\"")]
)
def test_a_list_where_one_value_goes_is_refused_with_the_line_to_type(typed, advice):
    assert advice in train("run", *QUICK, typed, status=1).text


@pytest.mark.long
@pytest.mark.parametrize("multirun", [False, True])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(text, text) for text in ("A ${seed}", r"a\${seed}", "'Tis a robot", "'A' meets 'B'", "a, b\\", "It's 5\"")],
        ("'A ${seed}, b'", "A ${seed}, b"),
        (r"'A \${seed}'", "A ${seed}"),
    ],
)
def test_a_caption_stays_as_typed(typed, meant, multirun):
    sweep = ["-m", "hydra.sweep.dir=out"] if multirun else ["hydra.run.dir=out/0"]
    encode("data/a.mkv", noise(5, 64, 96, 3))
    vacetune("plates", "data=pairs", "data.root=data", "control=edges", f"data.caption={typed}", *sweep)
    assert Path("out/0/plates/a/caption.txt").read_text() == meant


@pytest.mark.long
def test_quoted_captions_are_swept():
    encode("data/a.mkv", noise(5, 64, 96, 3))
    words = ["data=pairs", "data.root=data", "control=edges", "hydra.sweep.dir=out"]
    vacetune("plates", "-m", *words, "data.caption='A, ${seed}','B'")
    assert [Path(f"out/{job}/plates/a/caption.txt").read_text() for job in (0, 1)] == ["A, ${seed}", "B"]
