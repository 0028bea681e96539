"""`vacetune.load`, and adapter files that have left their run."""

import json
import re
import shutil
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import vacetune
from tests.support.cli import QUICK, run_in, train
from tests.support.episodes import episode, render, videos
from tests.support.media import decode, encode, noise
from vacetune.config import load_config
from vacetune.data.media.video_writer import write_video
from vacetune.data.types import Size
from vacetune.wan.adapters import comfyui


def export(run, format="comfyui"):
    run_in("export", "export", f"run={run}", f"format={format}", f"out={format}.safetensors")
    return Path(f"{format}.safetensors")


def controls(layers):
    return {name: layers[name] for name in ("depth", "seg", "normal")}


@pytest.mark.long
def test_generate_gives_the_very_frames_of_render_and_writes_nothing(continuing):
    layers = episode()
    render(continuing, "seed=3")
    before = sorted(Path().rglob("*"))
    torch.use_deterministic_algorithms(False)
    with hydra.initialize(None, version_base="1.3"):
        model = vacetune.load(continuing, "cache.dir=nowhere")
        assert hydra.compose(overrides=["+mine=1"]).mine == 1
    video = model.generate(controls(layers), prompt="A robot.", reference=layers["plate"], seed=3, clip="ep0")
    assert sorted(Path().rglob("*")) == before and not torch.are_deterministic_algorithms_enabled()
    write_video(Path("ours.mp4"), video, 16)
    assert Path("ours.mp4").read_bytes() == videos()["default/ep0.mp4"]


def test_generate_takes_any_length_and_size_and_follows_its_arguments(continuing):
    model = vacetune.load(continuing / "checkpoints/step-000004")
    layers = {"depth": noise(7, 37, 51), "seg": noise(7, 37, 51, below=9), "normal": noise(7, 37, 51, 3)}
    changes = [{}, {"seed": 1}, {"prompt": "A cube."}, {"reference": Image.new("RGB", (9, 9))}]
    made = [model.generate(layers, **each) for each in [*changes, {"first_frame": noise(20, 20, 3)}]]
    assert {(each.shape, each.dtype.name) for each in made} == {((7, 37, 51, 3), "uint8")}
    assert len({each.tobytes() for each in made}) == 5
    assert np.array_equal(model.generate(layers | {"depth": np.stack([layers["depth"]] * 3, axis=-1)}), made[0])
    assert model.generate({name: each[:1] for name, each in layers.items()}).shape == (1, 37, 51, 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seg": None}, "needs seg"),
        ({"seg": np.full((5, 32, 32), 9, np.uint8)}, "id 9"),
        ({"seg": noise(5, 32, 32, 3, below=3)}, "channels that differ"),
        ({"depth": np.zeros((5, 32, 32))}, "float64"),
        ({"depth": noise(4, 32, 32)}, "one length and size"),
        ({"dept": noise(5, 32, 32)}, "`dept` is not a layer"),
    ],
)
def test_layers_that_would_be_misread_are_refused(continuing, change, cause):
    layers = {"depth": noise(5, 32, 32), "seg": noise(5, 32, 32, below=9), "normal": noise(5, 32, 32, 3)} | change
    with pytest.raises(vacetune.UserError, match=cause):
        vacetune.load(continuing).generate({name: each for name, each in layers.items() if each is not None})


@pytest.mark.long
@pytest.mark.parametrize("adapter", ["lora", "full"])
def test_an_exported_file_alone_renders_and_samples_as_its_run(demo, adapter):
    words = [word for word in demo if "adapter" not in word] + [*QUICK, f"adapter={adapter}", "validation.every=0"]
    words += [
        "control=seg",
        "data.max_seg_id=12",
        "size=buckets",
        "letterbox=crop",
        "sampling.shift=3",
        "frames.count=9",
    ]
    train("run", *words)
    layers = episode(frames=11)
    render("run")
    data = ["data=bundles", "data.root=data"]
    run_in("sampled", "sample", "run=run", *data)
    expected = vacetune.load("run").generate({"seg": layers["seg"]})
    files = [export("run", format) for format in ("comfyui", "diffusers", "diffsynth")]
    shutil.rmtree("run")
    for file in files:
        render(file, out=file.stem)
        assert videos(file.stem) == videos()
    run_in("again", "sample", f"run={files[0]}", *data)
    assert len(videos("again")) == 1 and videos("again") == videos("sampled")
    assert np.array_equal(vacetune.load(files[1]).generate({"seg": layers["seg"]}), expected)


@pytest.mark.long
def test_a_file_is_refused_where_it_cannot_serve(continuing):
    episode(frames=5)
    file = shutil.copy(continuing / "adapter.safetensors", "copy.safetensors")
    assert "holds no data" in run_in("a", "sample", f"run={file}", status=1).text
    assert "Give its run's folder" in run_in("a", "evaluate", f"run={file}", status=1).text
    assert "data.max_seg_id: 8 -> 9" in render(file, "data.max_seg_id=9", status=1)
    assert "model.name" in render(file, "model=vace_1_3b", status=1)
    save_file(load_file(file), "bare.safetensors")
    assert "doesn't say how it was trained" in render("bare.safetensors", status=1)
    render(file, "sampling.steps=1")
    assert list(videos()) == ["default/ep0.mp4"]


@pytest.mark.parametrize("format", ["comfyui", "diffusers"])
def test_the_cards_snippet_runs_by_itself(continuing, format):
    card = export(continuing, format).with_suffix(".md").read_text()
    encode("control.mkv", noise(11, 48, 80, 3))
    Image.fromarray(noise(48, 80, 3)).save("reference.png")
    exec(re.findall(r"```python\n(.*?)```", card, re.DOTALL)[-1], {})
    assert decode("video.mp4").shape == (11, 48, 80, 3)


def inputs_of(graph, kind):
    return [node["inputs"] for node in graph.values() if node["class_type"] == kind]


def test_the_comfyui_workflow_has_the_runs_settings_and_no_loose_end(continuing):
    card = export(continuing).with_suffix(".md").read_text()
    graph = json.loads(Path("comfyui.workflow.json").read_text())
    assert [each["shift"] for each in inputs_of(graph, "ModelSamplingSD3")] == [5]
    assert inputs_of(graph, "LoraLoaderModelOnly")[0]["lora_name"] == "comfyui.safetensors"
    assert [inputs_of(graph, "WanVaceToVideo")[0][key] for key in ("width", "height", "length")] == [96, 64, 5]
    linked = {value[0] for node in graph.values() for value in node["inputs"].values() if isinstance(value, list)}
    assert [graph[id]["class_type"] for id in graph.keys() ^ linked] == ["SaveVideo"]
    assert all(trap in card for trap in ("shift is 8", "only the first reference", "change nothing"))


def test_two_experts_share_the_steps_of_the_workflow():
    config = load_config("model=vace_fun_a14b", "model.expert=low", "sampling.steps=10", "sampling.shift=7")
    graph = comfyui.workflow(config.model, config.sampling, "low.safetensors", True, 81, Size(480, 832))
    # At shift 7, the level 0.5 becomes the boundary, 875.
    steps = [(x["start_at_step"], x["end_at_step"], x["add_noise"]) for x in inputs_of(graph, "KSamplerAdvanced")]
    assert steps == [(0, 6, "enable"), (6, 10, "disable")]
    (lora,) = inputs_of(graph, "LoraLoaderModelOnly")
    assert "low_noise" in graph[lora["model"][0]]["inputs"]["unet_name"]
