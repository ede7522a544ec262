"""Measures quantised rows beside FBGEMM's, `top_k` beside faiss, and what fewer bits cost a ranking."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from workload import SHAPES, Shape, Workload, compared, heading, modules, raw_ids, row, th, torch

FASTER = "Times as fast"


def saved(scratch: str, tables: list[Any]) -> Path:
    """A folder whose table `tN` has the `N`th rows, by their raw ids."""
    store, folder = th.EmbeddingStore(), Path(tempfile.mkdtemp(dir=scratch))
    for number, rows in enumerate(tables):
        table = store.add_table(f"t{number}", rows.shape[1])
        for first in range(0, len(rows), 50_000):
            part = rows[first : first + 50_000]
            with store.writer() as writer:
                writer.assign(table, raw_ids(np.arange(first, first + len(part))), part)
            store.step()
    store.save(folder)
    return folder


def fbgemm_int8(tables: list[Any]) -> Any:
    """Its rows start with a scale and a bias of 16 bits each."""
    inference = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    kinds = inference.SparseType
    specifications = [
        ("", *rows.shape, kinds.INT8, inference.EmbeddingLocation.HOST) for rows in tables
    ]
    bags = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        specifications,
        device="cpu",
        output_dtype=kinds.FP32,
        bounds_check_mode=inference.BoundsCheckMode.NONE,
    )
    bags.initialize_weights()
    for (codes, ends), rows in zip(bags.split_embedding_weights(), tables, strict=True):
        packed = torch.ops.quantized.embedding_bag_byte_prepack(torch.from_numpy(rows))
        codes.copy_(packed[:, :-8])
        ends.copy_(packed[:, -8:].contiguous().view(torch.float32).half().view(torch.uint8))
    return bags


def pooling(scratch: str, quick: bool) -> None:
    def measure(work: Workload) -> list[str]:
        batches, offsets = [ids.numpy() for ids in work.raw], work.offsets.numpy()
        dense, dense_offsets = [ids.int() for ids in work.dense], work.offsets.int()

        def ours(follower: Any) -> Any:
            tables = [follower.table(f"t{number}") for number in range(len(work.sizes))]
            return lambda batch: follower.snapshot().pool_many(tables, batches[batch], offsets)

        def theirs(batch: int) -> Any:
            return bags(dense[batch], dense_offsets)

        cells = []
        for side in map(ours, followers):
            np.testing.assert_allclose(side(0), theirs(0), atol=0.05)
            cells += compared(*work.in_turns(side, theirs))
        return cells

    heading(
        "`int8` rows on one thread.",
        "Shape",
        "Private",
        "FBGEMM",
        FASTER,
        "Cached",
        "FBGEMM",
        FASTER,
    )
    large = {
        f"bags of 20, batch {batch}": Shape([(5_000_000, 20)], 64, batch)
        for batch in (1, 16, 128, 2048)
    }
    for shapes in large, {name: SHAPES[name] for name in ("online", "clicks-128", "clicks-2048")}:
        first, random = Workload(next(iter(shapes.values())), quick), np.random.default_rng(1)
        rows = [random.random((size, first.shape.dim), np.float32) for size in first.sizes]
        folder, bags = saved(scratch, rows), fbgemm_int8(rows)
        followers = [
            th.StoreFollower(folder, cache=cache, dtype="int8")
            for cache in (None, Path(scratch, "cache"))
        ]
        for name, shape in shapes.items():
            row(name, *measure(Workload(shape, quick)))


def top_k(scratch: str, quick: bool) -> None:
    def measure(follower: Any, queries: Any, is_exact: bool) -> list[str]:
        def ours(_: int) -> Any:
            return follower.snapshot().top_k(follower.table("t0"), queries, 20)

        # By default faiss would not take a product of matrices for so few queries, and would be four times slower.
        faiss.cvar.distance_compute_blas_threshold = 128
        np.testing.assert_allclose(
            ours(0)[1], index.search(queries, 20)[0], rtol=1e-5 if is_exact else 0.1
        )
        work.turns, work.steps = (1, 1) if quick else (7, 3) if len(queries) == 1 else (3, 1)
        return compared(*work.in_turns(ours, lambda _: index.search(queries, 20)))

    faiss, random, work = (
        import_module("faiss"),
        np.random.default_rng(1),
        Workload(SHAPES["bags-64"], True),
    )
    faiss.omp_set_num_threads(1)
    rows, index = (
        random.standard_normal((20_000 if quick else 5_000_000, 64), np.float32),
        faiss.IndexFlatIP(64),
    )
    index.add(rows)
    folder, cache = saved(scratch, [rows]), Path(scratch, "cache")
    heading("The best 20 rows on one thread.", "Follower, queries", "Ours", "faiss", FASTER)
    for kept, dtype in [
        (cache, "float32"),
        (None, "float32"),
        (cache, "int8"),
        (None, "int8"),
        (cache, "int4"),
    ]:
        follower = th.StoreFollower(folder, cache=kept, dtype=dtype)
        for count in 1, 256:
            queries = random.standard_normal((count, 64), np.float32)
            row(
                f"{'cached' if kept else 'private'} `{dtype}`, {count}",
                *measure(follower, queries, dtype == "float32"),
            )


def quality(scratch: str, quick: bool) -> None:
    """Matrix factorisation with a pairwise loss, on MovieLens 100k. A fifth of the pairs is held out."""
    random, store = np.random.default_rng(1), th.EmbeddingStore(1)
    pairs = random.permutation(np.loadtxt("target/movielens/u.data", np.int64)[:, :2])
    held_out, training = np.split(pairs, [len(pairs) // 5])
    rule = th.Adagrad(0.1, weight_decay=0.02)
    users, movies = (
        modules.Embedding(store.add_table(name, 64, init=th.Normal(0, 0.03), optimizer=rule))
        for name in ("users", "movies")
    )
    optimizer = modules.StoreOptimizer(store)
    for _ in range(1 if quick else 60):
        for batch in np.array_split(random.permutation(training), 80):
            others = random.integers(1, pairs[:, 1].max() + 1, len(batch))
            margins = (users(batch[:, 0]) * (movies(batch[:, 1]) - movies(others))).sum(1)
            torch.nn.functional.softplus(-margins).sum().backward()
            optimizer.step()
    store.save(folder := Path(scratch, "movielens"))

    asked, gains, exact = np.unique(held_out[:, 0]), 1 / np.log2(np.arange(2, 22)), None
    seen, wanted = ([of[of[:, 0] == user, 1] for user in asked] for of in (training, held_out))
    heading(
        "The best 20 movies for each user.", "`dtype`", "Recall", "NDCG", "Shared with `float32`"
    )
    for dtype in "float32", "float16", "bfloat16", "int8", "int4":
        follower = th.StoreFollower(folder, dtype=dtype)
        queries = follower.snapshot().lookup(follower.table("users"), asked)
        best = follower.snapshot().top_k(follower.table("movies"), queries, 20, exclude=seen)[0]
        exact, hits = best if exact is None else exact, np.array([*map(np.isin, best, wanted)])
        recall = np.mean(hits.sum(1) / [len(each) for each in wanted])
        ndcg = np.mean(hits @ gains / [gains[: len(each)].sum() for each in wanted])
        row(
            f"`{dtype}`",
            f"{recall:.4f}",
            f"{ndcg:.4f}",
            f"{np.mean([*map(np.isin, best, exact)]):.1%}",
        )


def main() -> None:
    parts = {part.__name__: part for part in (pooling, top_k, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="by default all run")
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    options = parser.parse_args()
    torch.set_num_threads(1)
    th.set_num_threads(1)
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](scratch, options.quick)


if __name__ == "__main__":
    main()
