"""Under torchrun: a sharded store's traffic and memory, and its time beside one process and TorchRec."""

import ctypes
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from workload import (
    BAG,
    DIM,
    RATE,
    Side,
    Workload,
    in_turns,
    modules,
    ratio,
    rows_asked_for,
    th,
    torch,
)

dist: Any = torch.distributed


class CountingRanks(modules.Ranks):  # type: ignore[misc, name-defined, unused-ignore]
    sent = 0

    def _all_to_all(self, outgoing: list[Any]) -> Any:
        lengths = [8 + len(message) for message in outgoing]
        self.sent += sum(lengths) - lengths[self.rank]
        return super()._all_to_all(outgoing)


def resident() -> int:
    """Without the free memory that the allocator keeps."""
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def trained(work: Workload, ranks: Any) -> tuple[Any, Side, int]:
    """A store, its side, and the memory that it has added after some steps."""
    before = resident()
    store = work.store(th.RowwiseAdagrad(RATE), ranks)
    step = work.ours(store)
    for batch in range(8):
        step(batch)
    return store, step, resident() - before


def on_all_ranks(number: int) -> list[int]:
    numbers = [0] * dist.get_world_size()
    dist.all_gather_object(numbers, number)
    return numbers


def torchrec(work: Workload) -> Side:
    """Row-wise sharding of dense ids, over FBGEMM's fused row-wise Adagrad."""
    rec: Any = import_module("torchrec")
    plans: Any = import_module("torchrec.distributed.sharding_plan")
    table = rec.EmbeddingBagConfig(work.rows, DIM, name="table", feature_names=["ids"])
    bags = rec.EmbeddingBagCollection([table], device=torch.device("meta"))
    fused = {
        "optimizer": import_module(
            "fbgemm_gpu.split_embedding_configs"
        ).EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": RATE,
    }
    sharder = import_module("torchrec.distributed.embeddingbag").EmbeddingBagCollectionSharder(
        fused_params=fused
    )
    plan = plans.construct_module_sharding_plan(
        bags, {"table": plans.row_wise(compute_kernel="fused")}, sharder, device_type="cpu"
    )
    group = rec.distributed.ShardingEnv.from_process_group(dist.group.WORLD)
    sharded, lengths = (
        sharder.shard(bags, plan, group, torch.device("cpu")),
        torch.full([work.bags], BAG),
    )

    def step(batch: int) -> None:
        ids = rec.KeyedJaggedTensor(["ids"], work.dense[batch], lengths=lengths)
        sharded(ids).values().backward(work.gradients)

    return step


def main() -> None:
    dist.init_process_group("gloo")
    ranks, rows = CountingRanks(), rows_asked_for()
    share, whole = Workload(rows, ranks.rank, ranks.size), Workload(rows)
    th.set_num_threads(1)
    trained(Workload(10_000), None)  # So that what PyTorch first loads counts for neither side.
    store, step, memory = trained(share, ranks)
    _, whole_step, whole_memory = trained(whole, None)

    ranks.sent, ids = 0, share.raw[8].unique()
    step(8)
    remote = int((store.snapshot().rank_of(ids) != ranks.rank).sum())
    sent, remote = sum(on_all_ranks(ranks.sent)), sum(on_all_ranks(remote))
    largest, threads = max(on_all_ranks(memory)), [1]

    def alone(count: int) -> Side:
        def step(batch: int) -> None:
            if ranks.rank == 0:
                if threads != [count]:
                    threads[0] = count
                    th.set_num_threads(count)
                whole_step(batch)

        return step

    sides = {"one process, 2 threads": alone(2), "one process, 1 thread": alone(1), "ours": step}
    times = in_turns({**sides, "TorchRec, row-wise": torchrec(share)}, dist.barrier)
    if ranks.rank == 0:
        least = remote * (8 + 2 * 4 * DIM)
        print(f"{rows} rows on {ranks.size} ranks: a step takes {np.median(times['ours']):.1f} ms.")
        print(
            f"A rank has {remote / ranks.size:.0f} distinct remote ids, and sends {sent / ranks.size / 1e6:.2f} MB,"
        )
        print(
            f"which is {sent / least:.3f} times the least. The larger rank adds {largest / 1e6:.0f} MB,"
        )
        print(
            f"which is {largest * ranks.size / whole_memory:.2f} times its share of one process's.\n"
        )
        print("| Beside | Its step | Its time over ours |\n|---|--:|--:|")
        for name in [name for name in times if name != "ours"]:
            print(
                f"| {name} | {np.median(times[name]):.1f} ms | {ratio(times[name], times['ours'])} |"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
