"""Records the settings of a render's videos, so that no folder ever mixes videos of different settings."""

from collections.abc import Mapping
from typing import Any

from vacetune.config.schema import RunConfig
from vacetune.errors import UserError
from vacetune.rendering.folder import RenderRecord
from vacetune.runs.changes import differences, differences_at
from vacetune.settings import Mark
from vacetune.storage.memo import Memo
from vacetune.storage.tensors import tensors_digest
from vacetune.workflows.render.plan import RenderPlan


def record_settings(plan: RenderPlan, weights: Mapping[str, str]) -> None:
    """Writes the folder's `render.json`, or raises a UserError if it was rendered with other settings.

    New looks may be added. `weights` has a digest for each part of the base model.
    """
    config, folder, record = plan.config, plan.folder, _record(plan, weights)
    stored = folder.read_record() or record
    # A job of backgrounds alone has no model, so it neither records nor contradicts one.
    of_the_model = {"config", "adapter", "weights", "plugins"}
    if not (stored.config and record.config):
        known = (stored if stored.config else record).model_dump(include=of_the_model)
        stored, record = stored.model_copy(update=known), record.model_copy(update=known)
    keys = config.marked_keys(Mark.DECIDES_VIDEOS) if record.config else []
    lines = differences_at(keys, stored.config, record.config)
    before, now = (
        each.model_dump(exclude={"config", "looks", "sources", "began_in_h264"}) for each in (stored, record)
    )
    lines += [line for _, line in differences(before, now)]
    lines += [
        line
        for name in stored.sources.keys() & record.sources.keys()
        for key, line in differences(stored.sources[name], record.sources[name], name.partition(" ")[2])
        if key.rpartition(".")[2] in stored.sources[name] and line not in lines
    ]
    lines += [
        f"the look {name}: its prompt, seed, images or what it keeps differ"
        for name, digest in record.looks.items()
        if stored.looks.get(name, digest) != digest
    ]
    if lines:
        advice = "Undo that to go on with it, or choose another `out`. A changed look can also take a new name."
        raise UserError(
            "\n".join([f"{folder.path} was rendered with other settings:", *(f"  {x}" for x in lines), advice])
        )
    kept: dict[str, Any] = {"looks": stored.looks | record.looks, "sources": stored.sources | record.sources}
    kept |= {"began_in_h264": stored.began_in_h264}
    folder.write_record(record.model_copy(update=kept))


def _record(plan: RenderPlan, weights: Mapping[str, str]) -> RenderRecord:
    config = plan.config
    adapters = [plan.experts and plan.experts.weights_for(expert) for expert in config.model.experts]
    return RenderRecord(
        config=_deciding_settings(config) if plan.needs_a_model else {},
        adapter=[tensors_digest(adapter.tensors)[:16] if adapter else None for adapter in adapters],
        weights={part: digest[:16] for part, digest in weights.items()},
        plugins=config.plugins(),
        looks={look.name: look.digest() for look in plan.looks},
        sources=_source_settings(config),
        format="lerobot" if plan.order.as_lerobot else "mp4",
    )


def _source_settings(config: RunConfig) -> dict[str, dict[str, Any]]:
    """Returns the settings that decide the pixels of the source, or of each member of a mix, by its class and key."""
    found = {}
    for name, member in config.data.members.items():
        ignored = {*member.marked_keys(Mark.NOT_IN_PIXELS), "reading_rules"} - {
            *member.marked_keys(Mark.DECIDES_VIDEOS)
        }
        key = f"data.sources.{name}" if name else "data"
        found[f"{member.stable_name()} {key}"] = member.model_dump(mode="json", exclude=ignored)
    return found


def _deciding_settings(config: RunConfig) -> dict[str, Any]:
    """Returns the part of the config tree that decides videos, with each stacked LoRA's digest for its path."""
    tree, memo, settings = config.as_tree(), Memo(config.cache.dir), dict[str, Any]()
    for key in config.marked_keys(Mark.DECIDES_VIDEOS):
        section, _, name = key.partition(".")
        settings.setdefault(section, {}).update({name: tree[section][name]} if name else tree[section])
    settings["sampling"]["loras"] = [
        [memo.file_digest(expert.own_path(lora.path))[:16], lora.strength]
        for lora in config.sampling.loras
        for expert in config.model.experts
    ]
    return settings
