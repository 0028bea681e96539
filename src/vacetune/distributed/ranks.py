"""The processes of one job, and how they agree. torch is imported only on joining, so data commands start quickly."""

import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from vacetune.distributed import devices, launcher
from vacetune.errors import UserError

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
# A download or a cache fill can take days. A rank that dies closes its sockets, which ends the wait at once.
_CPU_GROUP_TIMEOUT = timedelta(days=14)


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of the job.

    A method that exchanges anything is collective: every rank must call it, in the same order. With one rank they all
    work without a process group.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    device_name: str = "cpu"
    cpu_group: Any = None  # gloo, for everything but gradients and weights

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.device_name)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's share of the items: every `world_size`-th one."""
        return items[self.rank :: self.world_size]

    def padded_shard(self, items: Sequence[Item]) -> list[Item]:
        """As `shard`, but padded with repeats, because a sharded model needs as many passes from every rank."""
        return [
            items[place % len(items)]
            for place in range(self.rank, -(-len(items) // self.world_size) * self.world_size, self.world_size)
        ]

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value, in rank order."""
        if self.world_size == 1:
            return [value]
        import torch.distributed

        values: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(values, value, self.cpu_group)
        return values

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.gather(None)

    def run_on_all(self, work: Callable[[], Item]) -> list[Item]:
        """Run `work` on every rank and wait for all. A mistake or a disk error on one is raised on all."""
        if self.world_size == 1:
            return [work()]
        try:
            outcome: tuple[Any, Exception | None] = work(), None
        except (UserError, OSError) as error:
            outcome = None, error
        outcomes = self.gather(outcome)
        if failure := next((error for _, error in outcomes if error), None):
            raise failure
        return [result for result, _ in outcomes]

    def run_together(self, work: Callable[[], Item]) -> Item:
        """As `run_on_all`, but each rank keeps its own result, so it may be large."""
        results: list[Item] = []
        self.run_on_all(lambda: results.append(work()))
        return results[0]

    def run_on_first(self, work: Callable[[], Item]) -> Item:
        """Run `work` on the first rank, and give its result to all."""
        results: list[Any] = self.run_on_all(lambda: work() if self.is_main else None)
        return results[0]

    def require_shared(self, folder: Path, key: str) -> None:
        """Refuse a folder that not every rank sees. `key` is the setting that names it."""
        if self.world_size == 1:
            return
        token = folder / self.run_on_first(lambda: _leave_token(folder))
        seen = self.gather(token.exists())
        self.run_on_first(token.unlink)
        if not all(seen):
            raise UserError(f"Rank {seen.index(False)} doesn't see rank 0's files. Put {key} on a shared filesystem.")


def _leave_token(folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    token = folder / f".seen-{secrets.token_hex(8)}"
    token.touch()
    return token.name


_joined: list[Ranks] = []


def join(timeout_minutes: float, device: devices.DeviceChoice = "auto") -> Ranks:
    """Join once for the life of the process: a second process group, for a sweep's next job, can hang."""
    device_type = devices.device_type(device)
    if not _joined:
        _joined.append(_connect(timedelta(minutes=timeout_minutes), device_type))
    if (ranks := _joined[0]).device.type != device_type:
        raise UserError("The jobs of one sweep share their process, so they need the same trainer.device.")
    return ranks


def _connect(timeout: timedelta, device_type: str) -> Ranks:
    import torch
    from accelerate import PartialState

    state = PartialState(cpu=device_type == "cpu", timeout=timeout)
    if state.num_processes != launcher.world_size():
        raise UserError(
            f"{launcher.world_size()} processes were launched, but Accelerate joined {state.num_processes}. "
            "Start them with `accelerate launch --multi_gpu` or torchrun."
        )
    group = torch.distributed.new_group(backend="gloo", timeout=_CPU_GROUP_TIMEOUT) if state.num_processes > 1 else None
    # Accelerate calls the CPU `cpu:0`, which safetensors rejects.
    device = "cpu" if device_type == "cpu" else f"cuda:{torch.cuda.current_device()}"
    ranks = Ranks(state.process_index, state.num_processes, state.local_process_index, device, group)
    if device_type == "cuda":
        ranks.run_on_all(lambda: devices.prepare_card(ranks.device.index))
        if ranks.world_size > 1:
            _require_a_card_each(ranks)
            _start_nccl(ranks)
            devices.prepare_card(ranks.device.index)
    return ranks


def _require_a_card_each(ranks: Ranks) -> None:
    import torch

    card = torch.cuda.get_device_properties(ranks.device)
    cards = ranks.gather((socket.gethostname(), str(card.uuid), ranks.device.index))
    if len(set(cards)) < ranks.world_size:
        raise UserError(
            f"{ranks.world_size} ranks were started on {len(set(cards))} GPU(s), and NCCL needs one for each. "
            "Start fewer processes, or check CUDA_VISIBLE_DEVICES."
        )


def _start_nccl(ranks: Ranks) -> None:
    """NCCL takes its buffers at the first use of each collective. In a first step, no memory would be left for them."""
    import torch

    part = torch.zeros(2**20, device=ranks.device)
    whole = part.repeat(ranks.world_size)
    torch.distributed.all_reduce(whole)
    torch.distributed.all_gather(list(whole.chunk(ranks.world_size)), part)
    torch.distributed.reduce_scatter(part, list(whole.chunk(ranks.world_size)))
    torch.cuda.synchronize(ranks.device)


def leave() -> None:
    """Wait for the other ranks, and close the process group."""
    if _joined and (ranks := _joined.pop()).world_size > 1:
        import torch.distributed

        ranks.barrier()
        torch.distributed.destroy_process_group()
