import numpy as np
import pytest
import torch

from tests.support import mini
from tests.support.stock import pipeline_arguments, stock_denoiser, stock_pipeline
from vacetune.config import load_config
from vacetune.wan.adapter_file import AdapterWeights
from vacetune.wan.loading import load_for_inference
from vacetune.wan.sampling import Condition, generate

OPTIONS = {"seed": 7, "steps": 5, "guidance": 3.0, "shift": 4.0}


def ours(plates, model, denoiser_of):
    texts = (mini.TEXT.encode(text)["text"] for text in (plates.caption, "blurry"))
    sampling = load_config().sampling.replace(**OPTIONS)
    (latents,) = generate(model, denoiser_of, [Condition(mini.latents_of(plates), *texts)], sampling, mini.CPU)
    return mini.VAE.decode(latents)


def theirs(pipe, plates):
    options = {"seed": 7, "num_inference_steps": 5, "cfg_scale": 3.0, "sigma_shift": 4.0, "progress_bar_cmd": iter}
    video = pipe(plates.caption, "blurry", **pipeline_arguments(plates), **options, output_type="floatpoint")
    return (video[0].permute(1, 2, 3, 0).numpy() + 1) * 127.5


@pytest.mark.parametrize("references", [0, 1, 2])
def test_samples_equal_diffsynths_pipeline(references):
    plates = mini.random_plates(references=references, masked=True)
    video = ours(plates, load_config().model, lambda _: load_for_inference(mini.files(), mini.FP32, None))
    assert np.abs(video - theirs(stock_pipeline(), plates)).max() < 0.55


def test_a_pair_of_experts_switches_where_diffsynth_does():
    plates, pipe = mini.random_plates(), stock_pipeline()
    alone = theirs(pipe, plates)
    name = "vace_blocks.1.after_proj.weight"
    low = AdapterWeights({name: mini.files()[name] * -1})
    pipe.dit2, pipe.vace2 = stock_denoiser()
    with torch.no_grad():
        pipe.vace2.get_parameter(name).neg_()
    model = load_config("model=vace_fun_a14b").model
    video = ours(
        plates,
        model,
        lambda expert: load_for_inference(mini.files(), mini.FP32, low if expert.expert == "low" else None),
    )
    assert np.abs(video - theirs(pipe, plates)).max() < 0.55
    assert np.abs(video - alone).max() > 10
