"""Under torchrun: `clicks-2048` on a sharded store, beside one process and TorchRec."""

import argparse
from importlib import import_module
from typing import Any

from memory import resident
from workload import (
    RATE,
    SHAPES,
    Model,
    Side,
    Workload,
    compared,
    heading,
    modules,
    on_threads,
    row,
    th,
    torch,
)

dist: Any = torch.distributed


class CountingRanks(modules.Ranks):  # type: ignore[misc, name-defined, unused-ignore]
    sent = exchanges = 0

    def _all_to_all(self, outgoing: list[Any]) -> Any:
        lengths = [8 + len(message) for message in outgoing]
        self.sent += sum(lengths) - lengths[self.rank]
        self.exchanges += 1
        return super()._all_to_all(outgoing)


def trained(work: Workload, ranks: Any) -> tuple[Model, int]:
    """Our model, and the memory that it has added after some steps."""
    before, model = resident(), work.ours(ranks=ranks)
    for batch in range(8):
        model.step(batch)
    return model, resident() - before


def on_all_ranks(number: int) -> list[int]:
    numbers = [0] * dist.get_world_size()
    dist.all_gather_object(numbers, number)
    return numbers


def torchrec(work: Workload, by_rows: bool) -> Side:
    """Its sharding of dense ids by rows or by tables, over FBGEMM's fused row-wise Adagrad."""
    rec: Any = import_module("torchrec")
    plans: Any = import_module("torchrec.distributed.sharding_plan")
    training: Any = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    names = [f"t{number}" for number in range(len(work.sizes))]
    tables = [
        rec.EmbeddingBagConfig(rows, work.shape.dim, name=name, feature_names=[name])
        for name, rows in zip(names, work.sizes, strict=True)
    ]
    bags = rec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    fused = {
        "optimizer": training.OptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": RATE,
        "bounds_check_mode": training.BoundsCheckMode.NONE,
    }
    sharder = import_module("torchrec.distributed.embeddingbag").EmbeddingBagCollectionSharder(
        fused_params=fused
    )
    # Whole tables are dealt to the ranks in order of size.
    by_size = sorted(tables, key=lambda table: table.num_embeddings)
    places = {
        table.name: plans.row_wise(compute_kernel="fused")
        if by_rows
        else plans.table_wise(number % dist.get_world_size(), compute_kernel="fused")
        for number, table in enumerate(by_size)
    }
    plan = plans.construct_module_sharding_plan(bags, places, sharder, device_type="cpu")
    group = rec.distributed.ShardingEnv.from_process_group(dist.group.WORLD)
    sharded = sharder.shard(bags, plan, group, torch.device("cpu"))

    def forward(batch: int) -> Any:
        return sharded(
            rec.KeyedJaggedTensor(names, work.dense[batch], lengths=work.lengths)
        ).values()

    return work.model(forward).step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    quick, shape = parser.parse_args().quick, SHAPES["clicks-2048"]
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    th.set_num_threads(1)
    ranks = CountingRanks()
    share, whole = Workload(shape, quick, ranks.rank, ranks.size), Workload(shape, quick)
    trained(
        Workload(shape, True), None
    )  # So that what PyTorch first loads counts for neither side.
    (ours, memory), (alone, whole_memory) = trained(share, ranks), trained(whole, None)

    ranks.sent = ranks.exchanges = 0
    ours.step(8)
    distinct = torch.cat([ids.unique() for ids in share.raw[8].split(share.counts)])
    remote = int((ours.store.snapshot().rank_of(distinct) != ranks.rank).sum())
    sent, least = sum(on_all_ranks(ranks.sent)), sum(on_all_ranks(remote)) * (8 + 8 * shape.dim)
    exchanges, largest = ranks.exchanges, max(on_all_ranks(memory))

    step = alone.step if ranks.rank == 0 else lambda _: None
    sides = {
        "TorchRec, by tables": torchrec(share, False),
        "TorchRec, by rows": torchrec(share, True),
        "our one process, 1 thread": on_threads(1, step),
        "our one process, 2 threads": on_threads(2, step),
    }
    times, *others = share.in_turns(on_threads(1, ours.step), *sides.values(), wait=dist.barrier)
    if ranks.rank == 0:
        title = f"`clicks-2048` on {ranks.size} ranks of one thread, which share each batch."
        heading(title, "Beside", "Ours", "Theirs", "Times as fast")
        for name, theirs in zip(sides, others, strict=True):
            row(name, *compared(times, theirs))
        print(
            f"\nA step has {exchanges} exchanges. A rank sends {sent / ranks.size / 1e6:.2f} MB,",
            f"which is {sent / least:.3f} times the least. The larger rank adds {largest / 1e6:.0f} MB,",
            f"which is {largest * ranks.size / whole_memory:.2f} times its share of one process's.",
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
