"""On the null GPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.support import null_gpu
from tests.support.cli import QUICK, record, train
from vacetune.distributed.joining import join
from vacetune.training.uploads import Upload
from vacetune.wan.batch import Batch

FROM_THE_HUB = ["train", "model=vace_1_3b", "data.episodes=2", *QUICK]


def test_an_old_driver_is_refused_with_the_fix_unless_the_cpu_is_asked_for(demo):
    text = null_gpu.vacetune(*FROM_THE_HUB, status=1, NULL_OLD_DRIVER=1).text
    assert all(part in text for part in ("supports CUDA 12.8", "580", "trainer.device=cpu")) and "Fetching" not in text
    null_gpu.vacetune("train", *demo, *QUICK, "trainer.device=cpu", "hydra.run.dir=run", NULL_OLD_DRIVER=1)
    assert record("run")["hardware"]["device"] == "cpu"


def test_a_card_that_torch_has_no_kernels_for_is_refused():
    assert "compute capability 7.0" in null_gpu.vacetune(*FROM_THE_HUB, card="V100", status=1).text


def test_a_card_without_bf16_is_named_before_the_download():
    text = null_gpu.vacetune(*FROM_THE_HUB, card="T4", status=1).text
    assert text.index("no bf16") < text.index("Fetching")


def test_having_no_card_is_said_before_the_download(demo):
    text = train("run", *FROM_THE_HUB[1:], status=1).text
    assert text.index("Warning: No GPU") < text.index("Fetching")
    assert "No GPU" not in train("run", *FROM_THE_HUB[1:], "trainer.device=cpu", status=1).text
    assert "no GPU is visible" in train("run", *demo, "trainer.device=cuda", status=1).text


def test_more_ranks_than_cards_are_refused(demo):
    assert "2 ranks were started on 1 GPU" in null_gpu.vacetune("train", *demo, ranks=2, NULL_GPUS=1, status=1).text


def join_and_fill_the_card():
    ranks, blocks = join(1), []
    collectives = {line.split()[0] for line in Path("nccl.log").read_text().splitlines()}
    try:
        while True:
            blocks.append(torch.empty(2**27, dtype=torch.uint8, device=ranks.device))
    except torch.OutOfMemoryError:
        used = [index for index in range(ranks.world_size) if torch.cuda.memory_reserved(index)]
        return used, sorted(collectives), torch.cuda.mem_get_info()[0]


def test_each_rank_takes_its_own_card_starts_nccl_at_once_and_leaves_it_room():
    found = null_gpu.run(join_and_fill_the_card, ranks=3, NULL_NCCL_LOG="nccl.log").results
    assert [used for used, _, _ in found] == [[0], [1], [2]]
    assert all(kinds == ["allgather", "allreduce", "reducescatter"] and free >= 2**30 for _, kinds, free in found)


def upload_from_a_thread():
    device, batch = join(1).device, Batch(*[torch.zeros(2)] * 7)

    def work():
        Upload(batch, device).start()
        return torch.cuda.current_device()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_loader_thread_stays_on_its_ranks_card():
    assert null_gpu.run(upload_from_a_thread, ranks=2).results == [0, 1]
