"""From Hydra's config tree to typed objects, and back. Below this module there is no Hydra."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, ValidationError, model_validator

from vacetune.cache.settings import Cache
from vacetune.data.augment import Augmentation
from vacetune.data.buckets import SizePolicy
from vacetune.data.control import Control
from vacetune.data.footage.settings import Bundling
from vacetune.data.frames import FramePolicy
from vacetune.data.letterbox import Letterbox
from vacetune.data.sources.base import Source
from vacetune.errors import UserError
from vacetune.evaluation.settings import Validation
from vacetune.settings import Settings, UserPath, class_named, plugin_digests
from vacetune.storage.files import digest
from vacetune.training.settings import Checkpointing, Logger, Optim, Trainer
from vacetune.wan.settings import Adapter, Memory, Model, Objective, Sampling

Section = TypeVar("Section", bound=Settings)


def _target_of(base: type[Settings]) -> Callable[[Any], Any]:
    """Builds the class that `_target_` names. It must subclass `base`, so a stored config can call nothing else."""

    def build(node: Any) -> Any:
        if isinstance(node, base):
            return node
        if not isinstance(node, Mapping) or "_target_" not in node:
            raise ValueError(f"This must be a section with a _target_ that names a subclass of {base.__name__}.")
        try:
            kind = class_named(str(node["_target_"]))
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{node['_target_']} can't be imported ({error}). Put its folder on PYTHONPATH.") from None
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise ValueError(f"{node['_target_']} is not a subclass of {base.__name__}.")
        return kind.model_validate({key: value for key, value in node.items() if key != "_target_"})

    return build


class Run(Settings):
    """Every setting of a training run."""

    seed: NonNegativeInt
    data: Annotated[Source, BeforeValidator(_target_of(Source))]
    control: Annotated[Control, BeforeValidator(_target_of(Control))]
    frames: Annotated[FramePolicy, BeforeValidator(_target_of(FramePolicy))]
    size: Annotated[SizePolicy, BeforeValidator(_target_of(SizePolicy))]
    letterbox: Annotated[Letterbox, BeforeValidator(_target_of(Letterbox))]
    augment: dict[str, Annotated[Augmentation, BeforeValidator(_target_of(Augmentation))]]
    model: Annotated[Model, BeforeValidator(_target_of(Model))]
    adapter: Annotated[Adapter, BeforeValidator(_target_of(Adapter))]
    logger: Annotated[Logger, BeforeValidator(_target_of(Logger))]
    objective: Objective
    optim: Optim
    trainer: Trainer
    memory: Memory
    cache: Cache
    checkpoint: Checkpointing
    validation: Validation
    sampling: Sampling

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        if self.trainer.sharding == "fsdp" and (self.memory.fp8 or self.memory.stream_blocks):
            raise ValueError("FSDP can't shard fp8 or streamed blocks. Use trainer.sharding=none, or turn those off.")
        metric, validation = self.checkpoint.best_by or "val/loss", self.validation
        measured = validation.control_gain if "gain" in metric else validation.samples
        if not metric.startswith("val/loss") and not (validation.every and measured):
            raise ValueError(f"checkpoint.best_by={metric} is never measured. Turn it on under `validation`.")
        return self

    def with_batch_for(self, ranks: int) -> "Run":
        """With the global batch written out. The model's own is rounded up to fit the ranks."""
        size = self.trainer.batch_size
        if size and size % ranks:
            nearest = " or ".join(str(each) for each in (size // ranks * ranks, size // ranks * ranks + ranks) if each)
            raise UserError(f"trainer.batch_size={size} doesn't divide among {ranks} ranks. Use {nearest}.")
        size = size or -(-self.model.default_batch_size // ranks) * ranks
        return self.replace(trainer=self.trainer.replace(batch_size=size))

    def plugins(self) -> dict[str, str]:
        """A digest of the code of each class that the user brought."""
        sections = [*(value for _, value in self if isinstance(value, Settings)), *self.augment.values()]
        return {type(each).__name__: digest(code) for each in sections if (code := plugin_digests(type(each)))}

    def as_config(self) -> dict[str, Any]:
        """The tree that builds this run again."""
        return {name: _tree(value, bool(Run.model_fields[name].metadata) or name == "augment") for name, value in self}


def _tree(value: Any, targeted: bool) -> Any:
    if isinstance(value, dict):
        return {name: _tree(each, targeted) for name, each in value.items()}
    if not isinstance(value, Settings):
        return value
    target = {"_target_": f"{type(value).__module__}.{type(value).__qualname__}"} if targeted else {}
    return target | value.model_dump(mode="json")


class Arguments(Settings):
    """The keys that tell a command what to work on. They are no part of a run."""

    resume: UserPath | None
    run: UserPath | None
    partner: UserPath | None
    clips: PositiveInt | None
    format: Literal["diffusers", "comfyui", "diffsynth", "merged"] | None
    out: UserPath | None
    variant: NonNegativeInt | None
    rgb: UserPath | None
    depth: UserPath | None
    seg: UserPath | None
    mask: UserPath | None
    normal: UserPath | None
    caption: str | None
    bundle: Bundling


@dataclass(frozen=True)
class Job:
    """What a command is given."""

    run: Run
    arguments: Arguments
    folder: Path
    typed: frozenset[str] = frozenset()  # the keys on the command line
    choices: Mapping[str, str] = field(default_factory=dict)
    sweep: str | None = None


def build(tree: Mapping[str, Any]) -> tuple[Run, Arguments]:
    run = build_run({key: value for key, value in tree.items() if key not in Arguments.model_fields})
    return run, _checked(Arguments, {key: tree[key] for key in Arguments.model_fields})


def build_run(tree: Mapping[str, Any]) -> Run:
    """Check a resolved config, and name every mistake in it."""
    model, size = dict(tree["model"]), tree["size"]
    preset = model.pop("preset", {})
    if "tier" in size and size["tier"] is None and size.get("long_side") is None:
        size = size | preset.get("buckets", {})
    return _checked(Run, {**tree, "model": model, "size": size})


def _checked(kind: type[Section], values: Mapping[str, Any]) -> Section:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(_problem(each, values) for each in error.errors())) from None


def _problem(error: Any, values: Any) -> str:
    key, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ").rstrip(".")
    if error["type"] == "extra_forbidden":
        for name in error["loc"][:-1]:
            values = values[name]
        meant = get_close_matches(error["loc"][-1], [name for name in values if name != error["loc"][-1]], 1)
        return f"{key} is not a setting. " + (
            f"Did you mean {key.removesuffix(error['loc'][-1])}{meant[0]}?" if meant else "Remove it."
        )
    if error["type"] == "missing" or error["input"] is None:
        return f"{key} is not set. Add {key}=..."
    if isinstance(error["input"], Mapping):
        return f"{key}: {message}.".removeprefix(": ")
    return f"{key}={error['input']}: {message}."
