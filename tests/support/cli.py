"""Running commands, in this process or as real ones, and reading what they wrote."""

import io
import json
import pickle
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from safetensors.torch import load_file

from tests.support import mini
from vacetune import cli
from vacetune.config import load_config
from vacetune.distributed.ranks import Ranks
from vacetune.workflows.common.inputs import open_inputs

# Hydra composes each config twice, the first time only to read `hydra.mode`, which none of ours sets.
Hydra.get_mode = lambda *_, **__: None

ROOT = Path(__file__).parents[2]
_load_file, _loaded_files = FileConfigSource.load_config, {}


def _load_file_once(source, name):
    """Our own config files don't change while the tests run, and parsing them is a third of a composition."""
    if not Path(source.path).is_relative_to(ROOT / "conf"):
        return _load_file(source, name)
    if (key := (source.provider, source.path, name)) not in _loaded_files:
        _loaded_files[key] = pickle.dumps(_load_file(source, name))
    return pickle.loads(_loaded_files[key])


FileConfigSource.load_config = _load_file_once
QUICK = ["logger=none", "trainer.steps=2", "trainer.batch_size=2", "validation.samples=0", "validation.levels=1"]


@dataclass
class Outcome:
    status: int
    text: str
    folder: Path | None = None


def vacetune(*words, status=0):
    output, argv, found = io.StringIO(), sys.argv, 0
    try:
        with redirect_stdout(output), redirect_stderr(output):
            cli.main([str(word) for word in words])
    except SystemExit as exit:
        found = exit.code
    finally:
        sys.argv = argv
    assert found == status, output.getvalue()
    assert "Traceback" not in output.getvalue()
    return Outcome(found, output.getvalue())


def run_in(folder, command, *words, status=0):
    outcome = vacetune(command, *words, f"hydra.run.dir={folder}", status=status)
    outcome.folder = Path(folder).absolute()
    return outcome


def train(folder, *words, status=0):
    return run_in(folder, "train", *words, status=status)


def inputs(*words):
    return open_inputs(load_config(*map(str, words)), Ranks())


def plates(*words):
    """The first clip, as validation sees it."""
    opened = inputs(*words)
    return opened.dataset[opened.dataset.plain_recipe(opened.clips[0])]


def rows(folder, having="step"):
    every = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if "perf/" not in name} for row in every if having in row]


def column(folder, name):
    return [row[name] for row in rows(folder, name)]


def record(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def adapter(folder):
    return load_file(Path(folder) / "adapter.safetensors")


def assert_same_run(one, other):
    assert (Path(one) / "adapter.safetensors").read_bytes() == (Path(other) / "adapter.safetensors").read_bytes()
    assert rows(one) == rows(other)


def assert_close_run(one, other):
    """As close as another order of the same sums leaves them."""
    for name in ("train/loss", "train/grad_norm", "val/loss", "val/psnr"):
        assert column(one, name) == pytest.approx(column(other, name), rel=2e-3)
    assert mini.relative_error(adapter(one), adapter(other)) < 2e-3
