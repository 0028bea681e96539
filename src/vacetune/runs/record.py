"""`run.json`: all that is needed to continue, replay or describe a run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vacetune.errors import UserError
from vacetune.settings import stable_name_of
from vacetune.storage.files import read_json, write_json
from vacetune.storage.migrations import RUN_VERSION, migrate_record
from vacetune.wan.settings import Attention

MAX_RECORD_BYTES = 2**30
# These change where things are, how the work is laid out, or what is looked at. None changes what is trained.
OPERATIONAL = (
    "logger", "checkpoint", "validation", "sampling", "cache.dir", "cache.enabled",
    "data.root", "data.on_error", "model.path", "model.revision", "model.default_batch_size", "adapter.init",
    "model.denoiser_path", "model.vace_path", "model.text_encoder_path", "model.vae_path", "model.tokenizer_path",
    "trainer.micro_batch_size", "trainer.workers", "trainer.log_every", "trainer.compile", "trainer.attention",
    "trainer.fold_text", "trainer.sharding", "trainer.timeout_minutes", "trainer.device", "optim.fused",
    "memory.recompute", "memory.budget_gb", "memory.stream_blocks", "memory.offload_activations",
)  # fmt: skip


class Data(BaseModel):
    digest: str
    digest_version: int  # of the rule that gave the digests; a run keeps the one that it started with
    clips: dict[str, str]  # id -> digest of the files and the caption
    held_out: list[str]
    skipped: dict[str, list[str]]
    sizes: list[str]
    greys_masked: bool = False  # every masked control showed grey where it was to be generated


class Start(BaseModel):
    """One start of the run's process."""

    time: str
    from_step: int
    to_step: int
    changes: list[str]
    code: dict[str, Any]
    packages: dict[str, str]
    hardware: dict[str, Any]


class MemoryChoice(BaseModel):
    made_for: str  # a digest of the settings and hardware
    full: int
    selective: int
    estimate_gb: float
    offloads_inputs: bool = False


class AttentionChoice(BaseModel):
    made_for: str  # a digest of the settings and hardware
    training: Attention
    inference: Attention


class Result(BaseModel):
    step: int
    val_loss: float | None
    adapter_digest: str


class Record(BaseModel):
    format_version: int = RUN_VERSION
    id: str
    config: dict[str, Any]
    choices: dict[str, str]  # the option of each config group
    code: dict[str, Any]
    packages: dict[str, str]
    hardware: dict[str, Any]
    data: Data
    weights: dict[str, str]
    plugins: dict[str, str] = {}  # class -> digest of its code
    memory: MemoryChoice | None = None
    attention: AttentionChoice | None = None
    vae_encode_room: float | None = None  # bytes, on a card; it decides the tiles, and so the latents
    starts: list[Start] = []
    result: Result | None = None

    @classmethod
    def read(cls, run: Path) -> "Record":
        path = run / "run.json"
        if not path.is_file():
            raise UserError(f"{run} is not a run folder: it has no run.json. Give the folder that `train` printed.")
        stored = read_json(path, MAX_RECORD_BYTES)
        try:
            return cls.model_validate(migrate_record(stored, path))
        except (ValidationError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is damaged, or is not vacetune's. Restore it from a backup.") from None

    def write(self, run: Path) -> None:
        write_json(run / "run.json", self.model_dump(mode="json"))

    def data_changes(self, new: "Record") -> list[str]:
        before, after = self.data.clips, new.data.clips
        kinds = {
            "added": [id for id in after if id not in before],
            "removed": [id for id in before if id not in after],
            "changed": [id for id in after if before.get(id, after[id]) != after[id]],
        }
        changes = [
            f"data: {len(ids)} {kind} ({', '.join(ids[:5])}{', ...' * (len(ids) > 5)})"
            for kind, ids in kinds.items()
            if ids
        ]
        return changes or ["data: the clips' order or episodes changed"] * (self.data.digest != new.data.digest)

    def file_changes(self, new: "Record") -> list[str]:
        weights = [f"weights: the {name} differs" for name, _ in differences(self.weights, new.weights)]
        return weights + [f"plug-in: the code of {name} differs" for name, _ in differences(self.plugins, new.plugins)]


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each dotted key whose value differs, and a line that says how."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        old_class, new_class = (stable_name_of(section.get("_target_", "none")) for section in (old, new))
        if old_class != new_class:
            yield key, f"{key}: {old_class} -> {new_class}"
            return
        for name in {**old, **new}:
            if name != "_target_":
                yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, f"{key}: {old} -> {new}"


def require_continuable(run: Path, stored: Record, new: Record) -> list[str]:
    """The changes that are allowed. Any other is refused."""
    allowed: list[str] = []
    refused = stored.data_changes(new) + stored.file_changes(new)
    for key, line in differences(stored.config, new.config):
        longer = key == "trainer.steps" and new.config["trainer"]["steps"] > stored.config["trainer"]["steps"]
        operational = any(key == each or key.startswith(f"{each}.") for each in OPERATIONAL)
        (allowed if longer or operational else refused).append(line)
    if refused:
        advice = "Undo that to continue it, or start a new run in another folder (hydra.run.dir)."
        raise UserError(
            "\n".join([f"{run} holds a run that differs from this one:", *(f"  {line}" for line in refused), advice])
        )
    return allowed
