"""`vacetune render`, which renders every frame of every clip in each look, as a job that can be killed and resumed."""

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
    """Renders the videos that the order's folder lacks, and returns its manifest. Every rank must call it.

    Without `experts`, the config's model is used as it was published. Videos go to `order.out`, and `output_dir` is the
    job's own folder.
    """
    plan = RenderPlan.of(config, experts, order)
    ranks = plan.ranks
    ranks.require_shared(order.out, "out")
    with locked(plan.folder.lock_file, "out", ranks), explain_out_of_memory():
        pretrained = Pretrained.open(plan.inputs, ranks, output_dir) if plan.needs_a_model else None
        if experts and pretrained:
            experts.primary.warn_of_other_base_files(pretrained.digests)
        ranks.run_on_first(lambda: record_settings(plan, pretrained.digests if pretrained else {}))
        job = RenderJob(plan, pretrained)
        with deferred_stops():
            job.run()
        return ranks.run_on_first(job.finish)
