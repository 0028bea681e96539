import json
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from diffsynth.models.wan_video_vae import WanVideoVAE
from safetensors.torch import load_file, save_file

from tests.support import mini
from tests.support.cli import QUICK, adapter, column, train
from tests.support.media import BUNDLES, bundle, window
from tests.support.processes import execute
from tests.support.stock import stock_inputs, stock_pipeline
from vacetune.config import load_config
from vacetune.distributed.ranks import Ranks
from vacetune.training import model_setup
from vacetune.wan.encoders import text as text_encoder
from vacetune.wan.encoders import video as encoders
from vacetune.wan.settings import MINI_FOLDER
from vacetune.wan.weights.folder import ModelFolder
from vacetune.wan.weights.loading import empty_denoiser, load_for_training
from vacetune.wan.weights.storage import WeightStorage
from vacetune.workflows.common import pretrained

DENOISER, TEXT_ENCODER = "diffusion_pytorch_model", "models_t5_umt5-xxl-enc-bf16"


@pytest.fixture
def folder():
    """The miniature in the published form: fp32 shards, and a pickled text encoder."""
    root = Path(shutil.copytree(MINI_FOLDER, "model"))
    weights = load_file(root / f"{DENOISER}.safetensors")
    for shard in range(3):
        save_file(
            {name: weights[name] for name in list(weights)[shard::3]},
            root / f"{DENOISER}-0000{shard + 1}-of-00003.safetensors",
        )
    torch.save(load_file(root / f"{TEXT_ENCODER}.safetensors"), root / f"{TEXT_ENCODER}.pth")
    for stem in (DENOISER, TEXT_ENCODER):
        (root / f"{stem}.safetensors").unlink()
    bundle(window(), size=(32, 32))
    return root


LARGE = [*BUNDLES, *QUICK, "model=vace_1_3b", "model.path=model", "size.height=32", "size.width=32"]


@pytest.mark.long
def test_the_real_vae_class_and_fp32_shards_train_in_bf16_with_no_encoder_left(folder, monkeypatch):
    torch.manual_seed(0)
    vae = WanVideoVAE().to(torch.bfloat16)
    (folder / "Wan2.1_VAE.safetensors").unlink()
    torch.save(vae.model.state_dict(), folder / "Wan2.1_VAE.pth")
    loaded, alive, real_fill, real_load = [], [], encoders.load_weights, model_setup.load_for_training
    for encoder in (encoders, text_encoder):
        monkeypatch.setattr(
            encoder,
            "load_weights",
            lambda module, *rest: (loaded.append(weakref.ref(module)), real_fill(module, *rest)),
        )
    monkeypatch.setattr(
        model_setup, "load_for_training", lambda *all: (alive.extend(ref() for ref in loaded), real_load(*all))[1]
    )
    run = train("run", *LARGE, "cache.variants=1", "validation.samples=1", "sampling.steps=1").folder
    assert alive == [None, None]
    assert len(column(run, "val/psnr")) == 2
    assert all(tensor.dtype == torch.float32 and tensor.any() for tensor in adapter(run).values())

    plates, pipe = mini.random_plates(frames=5, size=(16, 32), masked=True), stock_pipeline()
    pipe.vae = vae.float()
    ours = mini.latents_of(plates, encoders.VideoEncoder.of(ModelFolder(mini.FOLDER.model, folder), mini.FP32))
    theirs = stock_inputs(pipe, plates)
    torch.testing.assert_close(ours.clean()[None], theirs["input_latents"])
    torch.testing.assert_close(ours.context()[None], theirs["vace_context"])


def test_weights_go_one_at_a_time_to_the_ranks_own_device():
    read, most_alive = [], 0

    class Watched(dict):
        def __missing__(self, name):
            nonlocal most_alive
            tensor = files[name].clone()
            read.append(weakref.ref(tensor))
            most_alive = max(most_alive, sum(ref() is not None for ref in read))
            return tensor

    files = mini.files()
    model = load_for_training(
        empty_denoiser(files), Watched(), WeightStorage(torch.device("meta"), torch.bfloat16), mini.LORA, 0
    )
    assert len(read) == len(files)
    assert most_alive <= 2
    kinds = {(weight.device.type, weight.dtype, weight.requires_grad) for weight in model.parameters()}
    assert kinds == {("meta", torch.bfloat16, False), ("meta", torch.float32, True)}


@pytest.mark.parametrize(
    "name", [f"{DENOISER}-00002-of-00003.safetensors", f"{TEXT_ENCODER}.pth", "google/umt5-xxl/tokenizer.json"]
)
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert f"{name} is missing" in train("run", *LARGE, status=1).text


def test_weights_without_vace_are_named(folder):
    for shard in folder.glob(f"{DENOISER}*"):
        save_file({name: tensor.clone() for name, tensor in load_file(shard).items() if "vace" not in name}, shard)
    assert "has no VACE branch" in train("run", *LARGE, status=1).text


def test_a_cut_off_shard_is_named(folder):
    os.truncate(folder / f"{DENOISER}-00003-of-00003.safetensors", 50_000)
    assert "00003.safetensors is damaged" in train("run", *LARGE, status=1).text


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_pickled_weight_file_cannot_run_code(folder):
    torch.save({"weight": Trap()}, folder / f"{TEXT_ENCODER}.pth")
    assert "holds more than tensors" in train("run", *LARGE, status=1).text
    assert not Path("sprung").exists()


def test_a_model_folder_cannot_name_code_to_run(folder):
    entries = json.loads((folder / "architectures.json").read_text())
    trap = {"model_class": "os.makedirs", "extra_kwargs": {"name": "sprung"}}
    trapped = [entry | trap if entry["model_name"] == "patch_codec" else entry for entry in entries]
    (folder / "architectures.json").write_text(json.dumps(trapped))
    # Our own class gets the arguments, and doesn't know them.
    with pytest.raises(TypeError, match="PatchCodec"):
        mini.VAE.of(ModelFolder(mini.FOLDER.model, folder), mini.FP32).encode_blank(1, (16, 16))
    assert not Path("sprung").exists()


@pytest.mark.parametrize(("local_rank", "downloads"), [(0, 1), (1, 0)])
def test_one_rank_on_each_machine_downloads(folder, monkeypatch, local_rank, downloads):
    calls = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda repo, **options: calls.append((repo, options)) or str(folder)
    )
    assert pretrained.find_or_download(load_config("model=vace_14b").model, Ranks(local_rank=local_rank)).root == folder
    assert {repo for repo, _ in calls} == {"Wan-AI/Wan2.1-VACE-14B"}
    assert sum(not options["local_files_only"] for _, options in calls) == downloads


def test_a_failed_download_says_what_to_do(folder):
    assert "Set model.path" in train("run", *BUNDLES, *QUICK, "model=vace_1_3b", status=1).text


@pytest.mark.slow
@pytest.mark.skipif("VACETUNE_STANDIN" not in os.environ, reason="VACETUNE_STANDIN is not set")
def test_the_full_size_model_trains_and_diffsynth_loads_all_150_modules(real):
    from diffsynth.pipelines.wan_video import ModelConfig, WanVideoPipeline

    standin = Path(os.environ["VACETUNE_STANDIN"])
    words = ["model=vace_1_3b", f"model.path={standin}", "data=bundles", f"data.root={real / 'bundles'}", *QUICK]
    words += ["frames.count=5", "size.height=64", "size.width=96", "validation.clips=1", "optim.lr=1e-3"]
    execute(*words, "hydra.run.dir=run", OMP_NUM_THREADS=2)

    configs = [ModelConfig(path=[str(path) for path in standin.glob(f"{DENOISER}*.safetensors")])]
    pipe = WanVideoPipeline.from_pretrained(device="cpu", model_configs=configs, tokenizer_config=None)
    before = {name: tensor.clone() for name, tensor in pipe.vace.state_dict().items()}
    pipe.load_lora(pipe.vace, "run/adapter.safetensors")
    assert sum(not torch.equal(tensor, before[name]) for name, tensor in pipe.vace.state_dict().items()) == 150
    assert "Use model=vace_1_3b" in train("other", *words, "model=vace_14b", status=1).text
