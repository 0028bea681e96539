"""Where other people's packages and files meet ours."""

from pathlib import Path

import huggingface_hub
import pytest

from tests.support.cli import QUICK, ROOT
from tests.support.processes import execute
from vacetune.config import load_config
from vacetune.errors import UserError
from vacetune.storage.hub import local_copy


@pytest.mark.long
def test_attention_packages_that_were_built_for_another_torch_are_named_and_left_out(demo):
    names = {"flash_attn": "ImportError", "flash_attn_interface": "OSError", "sageattention": "RuntimeError"}
    for name, error in names.items():
        Path(f"{name}.py").write_text(f"raise {error}('undefined symbol')")
    script = ROOT / "train.py"
    text = execute(
        *demo, *QUICK, launcher=["-c", f"import sys; sys.argv[:2] = ['']; exec(open('{script}').read())"]
    ).text
    assert all(text.count(f"Warning: {name} is installed but can't be imported") == 1 for name in names)


@pytest.mark.parametrize(
    "pair", ["a_high_noise.safetensors,a_low_noise.safetensors", "x/LOW.safetensors:0.5,y/HIGH.safetensors"]
)
def test_a_pair_of_loras_is_not_added_to_both_experts(pair):
    with pytest.raises(UserError, match=r"\{expert\} in place of high or low"):
        load_config("model=vace_fun_a14b", f"sampling.loras=[{pair}]")


def test_each_expert_takes_its_own_file_of_a_pair():
    config = load_config("model=vace_fun_a14b", "sampling.loras=[{EXPERT}.safetensors:0.5,highway.safetensors]")
    paths = [[each.own_path(lora.path).stem for lora in config.sampling.loras] for each in config.model.experts]
    assert paths == [["HIGH", "highway"], ["LOW", "highway"]]
    assert load_config("model=vace_fun_a14b", "sampling.loras=[high_detail.safetensors,low_light.safetensors]")
    with pytest.raises(UserError, match="has no experts"):
        load_config("sampling.loras=[{expert}.safetensors]")


@pytest.mark.parametrize(
    ("offered", "fetched"),
    [(["model.safetensors", "model.bin"], "model.safetensors"), (["model.bin"], "model.bin")],
)
def test_a_hub_model_is_fetched_at_its_revision_in_one_form(monkeypatch, offered, fetched):
    def download(name, repo_type, revision, allow_patterns):
        (folder := Path(name, revision)).mkdir(parents=True, exist_ok=True)
        for file in map(folder.joinpath, ["config.json", *offered]):
            if any(map(file.match, allow_patterns)):
                file.touch()
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    folder = local_copy(load_config("data.depth_model=lab/depth@v2").data.depth_model, "data.depth_model", "model")
    assert folder == Path("lab/depth/v2") and {path.name for path in folder.iterdir()} == {"config.json", fetched}
