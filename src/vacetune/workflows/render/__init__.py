"""Rendering every frame of every clip in each look, as a batch job that can be killed and started again."""

from pathlib import Path

from vacetune.config.schema import RunConfig
from vacetune.distributed.stop import deferred_stops
from vacetune.rendering.folder import ManifestRow
from vacetune.workflows.common.locking import locked
from vacetune.workflows.common.pretrained import Pretrained, explain_out_of_memory
from vacetune.workflows.common.trained_run import TrainedExperts
from vacetune.workflows.render.job import RenderJob
from vacetune.workflows.render.plan import RenderOrder, RenderPlan
from vacetune.workflows.render.record import record_settings


def render(
    config: RunConfig, experts: TrainedExperts | None, order: RenderOrder, output_dir: Path
) -> list[ManifestRow]:
    """Render what the order's folder lacks, and return its manifest. Every rank calls it.

    Without `experts`, the config's model is used as it was published.
    """
    plan = RenderPlan.of(config, experts, order)
    ranks = plan.ranks
    ranks.require_shared(order.out, "out")
    with locked(plan.folder.lock_file, "out", ranks), explain_out_of_memory():
        pretrained = Pretrained.open(plan.inputs, ranks, output_dir)
        if experts:
            experts.primary.warn_of_other_base_files(pretrained.digests)
        ranks.run_on_first(lambda: record_settings(plan, pretrained.digests))
        job = RenderJob(plan, pretrained)
        with deferred_stops():
            job.run()
        return ranks.run_on_first(job.finish)
