"""`vacetune sample`, which generates one window of each clip with a run's adapter."""

from pathlib import Path

from vacetune.config.schema import RunConfig
from vacetune.console import counted, progress, say
from vacetune.data.media.video_writer import write_video
from vacetune.evaluation.scorer import condition_of
from vacetune.wan.sampling import generate
from vacetune.workflows.common.inference import ClipChoice, Inference
from vacetune.workflows.common.pretrained import explain_out_of_memory
from vacetune.workflows.common.trained_run import TrainedExperts


def sample(
    config: RunConfig, experts: TrainedExperts, output_dir: Path, choice: ClipChoice | None = None
) -> list[Path]:
    """Writes a video for each chosen clip under `output_dir/samples`, and returns their paths. Every rank calls it."""
    sampling, samples_dir = config.sampling, output_dir / "samples"
    with explain_out_of_memory():
        inference = Inference.open(config, experts, output_dir, choice or ClipChoice(), needs_target=False)
        pretrained, dataset, ranks = inference.pretrained, inference.inputs.dataset, inference.pretrained.ranks
        recipes = [dataset.plain_recipe(clip) for clip in inference.clips]
        paths = {clip.id: samples_dir / f"{clip.id}.mp4" for clip in inference.clips}
        pretrained.fill_cache(recipes, [text for recipe in recipes for text in sampling.captions(recipe.caption)])
        own, denoiser_of = ranks.replica_shard(recipes), inference.denoisers().kept()

        def write_own() -> None:
            with progress("Sampling", len(own) * sampling.passes) as advance:
                for recipe in own:
                    condition = condition_of(recipe, pretrained.encodings, sampling)
                    (latents,) = generate(config.model, denoiser_of, [condition], sampling, ranks.device, advance)
                    if ranks.sequence_group.is_main:
                        video = pretrained.vae.decode(latents)[: recipe.real_frames]
                        write_video(paths[recipe.clip.id], video, dataset.frames.rate(recipe.clip))

        ranks.run_in_groups(write_own)
    say(f"Wrote {counted(len(recipes), 'video')} of {inference.clip_kind} clips to {samples_dir}")
    return list(paths.values())
