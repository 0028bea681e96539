"""`vacetune sample`"""

from vacetune.config.schema import Job
from vacetune.console import counted, progress, say
from vacetune.data.media.video_writer import write_video
from vacetune.evaluation.scorer import condition_of
from vacetune.wan.sampling import generate
from vacetune.workflows.hardware import join_ranks
from vacetune.workflows.inputs import open_inputs
from vacetune.workflows.pretrained import BaseModel, advice_on_memory
from vacetune.workflows.trained_run import (
    chosen_clips,
    denoisers,
    inference_kernels,
    inference_settings,
    require_base,
    trained_experts,
)


def run(job: Job) -> None:
    experts = trained_experts(job)
    lead = next(iter(experts.values()))
    settings = inference_settings(job, lead)
    ranks, sampling = join_ranks(settings), settings.sampling
    inputs = open_inputs(settings, ranks, needs_target=False)
    clips, kind = chosen_clips(job, lead, inputs)
    recipes = [inputs.dataset.plain_recipe(clip) for clip in clips]
    with advice_on_memory():
        base = BaseModel.open(settings, ranks, inputs.dataset, job.folder)
        require_base(base.digests, lead)
        denoiser_of = denoisers(base, experts, inference_kernels(base, recipes))
        base.fill(recipes, [text for recipe in recipes for text in sampling.captions(recipe.caption)])
        own = ranks.share(recipes)
        conditions = [condition_of(recipe, base.encodings, sampling) for recipe in own]
        with progress("Sampling", len(own) * sampling.steps) as advance:
            latents = generate(settings.model, denoiser_of, conditions, sampling, ranks.device, advance)
        for recipe, each in zip(own, latents, strict=True):
            video = base.vae.decode(each)[: recipe.real_frames]
            write_video(
                job.folder / "samples" / f"{recipe.clip.id}.mp4", video, inputs.dataset.frames.rate(recipe.clip)
            )
    ranks.gather(None)
    say(f"Wrote {counted(len(recipes), 'video')} of {kind} clips to {job.folder / 'samples'}")
