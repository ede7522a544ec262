import copy
import threading

import numpy as np
import pandas as pd
import pytest

import tensorhold as th


def train(store, table, ids):
    with store.writer(0) as writer:
        writer.push(table, ids, writer.lookup(table, ids) - 1)
    return store.step()


def test_a_step_applies_gradients_and_an_old_snapshot_keeps_its_rows(store, items):
    before, initial = store.snapshot(), store.writer().lookup(items, [7])
    report = train(store, items, [7])
    assert (report.step, report.commits, report.updated, report.admitted) == (1, 1, 1, 1)
    assert initial.any() and not before.lookup(items, [7]).any()
    snapshot = store.snapshot()
    np.testing.assert_allclose(snapshot.lookup(items, [[7, 8]]), [[[1] * 4, [0] * 4]], atol=1e-6)
    assert snapshot.contains(items, [[7, 8]]).tolist() == [[True, False]]
    assert (snapshot.step, snapshot.len(items), snapshot.table_names()) == (1, 1, ["items"])


@pytest.mark.parametrize(
    "ids",
    [
        [-1, 5, 100],
        (2**64 - 1, 5, 100),
        [np.uint64(2**64 - 1), np.int8(5), 100],
        np.array([-1, 5, 100], np.int8),
        np.array([-1, 5, 100], ">i4"),
        np.array([2**64 - 1, 5, 100], np.uint64),
        np.array([100, 0, 5, 0, -1])[::-2],
        np.frombuffer(b"\0" + np.array([-1, 5, 100]).tobytes(), np.int64, offset=1),
        np.array([-1, 5, 100], object),
        pd.Series([-1, 5, 100], index=[9, 8, 7]),
        pd.Series([-1, 5, 100], dtype="Int32"),
        pd.Series([-1, 5, 100], dtype="category"),
    ],
)
def test_ids_come_as_people_have_them(store, items, ids):
    expected = store.writer().lookup(items, np.array([-1, 5, 100]))
    assert np.array_equal(store.writer().lookup(items, ids), expected)


def test_a_list_of_negative_and_huge_ids_is_exact(store, items):
    train(store, items, [2**63 + 1, -2])
    assert store.snapshot().ids(items).tolist() == [-(2**63) + 1, -2]
    assert store.snapshot().lookup(items, []).shape == (0, 4)
    assert store.snapshot().lookup(items, 3).shape == (4,)


@pytest.mark.parametrize(
    ("ids", "kind", "cause"),
    [
        (np.array([1.0]), TypeError, "must be integers, not float64"),
        ([1, 2.0], TypeError, "one is 2.0"),
        ([True], TypeError, "one is True"),
        (["a"], TypeError, "hash_ids"),
        (pd.Series(["a"]), TypeError, "hash_ids"),
        (pd.Series([1, None], dtype="Int64"), TypeError, "some are missing"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "masked"),
        (np.array([1], "datetime64[ns]"), TypeError, "not datetime64"),
        (None, TypeError, "one is None"),
        ([2**64], OverflowError, "64 bits"),
        (np.broadcast_to(1, 2**50), MemoryError, "allocate"),
    ],
)
def test_what_is_no_id_is_refused(store, items, ids, kind, cause):
    with pytest.raises(kind, match=cause):
        store.snapshot().lookup(items, ids)


def test_the_hash_of_text_is_xxh3():
    hashes = th.hash_ids([["", "a"], ["é", "é".encode()]]).view(np.uint64)
    assert hashes[0].tolist() == [0x2D06800538D394C2, 0xE6C632B61E964E1F]
    assert hashes[1, 0] == hashes[1, 1]
    assert th.hash_ids("a") == th.hash_ids(pd.Series(["a"]))[0] != th.hash_ids("a\0")
    with pytest.raises(TypeError, match="None"):
        th.hash_ids(["a", None])


def test_a_refused_call_adds_nothing(store, items):
    row, other = np.ones((1, 4)), th.EmbeddingStore().add_table("items", 4)
    with store.writer(3) as writer:
        for call, kind, cause in [
            (lambda: writer.push(items, [1, 2], row), ValueError, r"shape \(2, 4\), not \(1, 4\)"),
            (lambda: writer.push(items, [9], row * np.nan), ValueError, "id 9 in table `items`"),
            (lambda: writer.push(items, [9], row * 1j), TypeError, "complex"),
            (lambda: writer.push(other, [9], row), ValueError, "another store"),
            (lambda: writer.push("items", [9], row), TypeError, "expected a Table"),
            (lambda: writer.push_pooled(items, [9], [1], row), ValueError, "the first is 1"),
            (lambda: writer.pool(items, [9], [-1]), ValueError, "negative"),
            (lambda: writer.pool(items, [9]), ValueError, "no offsets"),
            (lambda: writer.pool(items, [[9]], mode="max"), ValueError, "'max'"),
            (lambda: writer.assign(items, [9], row * np.inf), ValueError, "assigned row"),
        ]:
            with pytest.raises(kind, match=cause):
                call()
    with pytest.raises(KeyError), store.writer() as writer:
        writer.push(items, [1], row)
        store.table("users")
    with pytest.raises(RuntimeError, match="open another"):
        writer.commit()
    assert store.step().updated == 0


@pytest.mark.parametrize(
    ("settings", "kind", "cause"),
    [
        ({"dim": 0}, ValueError, "from 1 to 65536"),
        ({"dim": -1}, ValueError, "`dim`"),
        ({"dim": 4.0}, TypeError, "`dim`"),
        ({"dtype": np.float64}, ValueError, "not float64"),
        ({"init": "zeros"}, TypeError, "`init`"),
        ({"optimizer": th.SGD}, TypeError, "`optimizer`"),
        ({"optimizer": th.Adam(0.1, betas=(0.9, 1))}, ValueError, "beta"),
        ({"max_rows": 0}, ValueError, "max_rows"),
        ({"name": "n" * 1025}, ValueError, "at most 1024 bytes"),
    ],
)
def test_bad_settings_are_refused_by_name(store, settings, kind, cause):
    with pytest.raises(kind, match=cause):
        store.add_table(**{"name": "items", "dim": 4, **settings})
    assert store.snapshot().table_names() == []


def test_admission_eviction_and_half_precision(store):
    table = store.add_table("t", 2, dtype=np.float16, admit_after=2, evict_idle=2)
    train(store, table, [1, 1, 2])
    assert (store.snapshot().ids(table).tolist(), store.snapshot().stats(table).waiting) == ([1], 1)
    row = store.snapshot().lookup(table, 1)
    assert np.array_equal(row, row.astype(np.float16))
    assert [store.step().evicted for _ in range(2)] == [0, 1]


def test_the_number_of_threads_changes_no_bit():
    random, results, usual = np.random.default_rng(1), [], th.get_num_threads()
    ids, weights = random.integers(0, 5000, 20_000), random.random(20_000)
    offsets = np.sort([0, *random.integers(0, 20_001, 999)])
    for threads in [1, 3]:
        th.set_num_threads(threads)
        store = th.EmbeddingStore(1)
        table = store.add_table("t", 8, optimizer=th.RowwiseAdagrad(0.1))
        with store.writer() as writer:
            pooled = writer.pool(table, ids, offsets, per_sample_weights=weights)
            writer.push_pooled(table, ids, offsets, pooled, per_sample_weights=weights)
        train(store, table, ids)
        for read in [lambda r, t: r.lookup(t, ids), lambda r, t: r.pool(t, ids, offsets)]:
            assert np.array_equal(read(store.writer(), table), read(store.snapshot(), table))
        results.append(store.snapshot().export(table)[1])
    th.set_num_threads(usual)
    assert np.array_equal(*results)


def test_a_thread_serves_whole_steps_while_another_trains(store):
    table, ids = store.add_table("t", 8, init=th.Zeros(), optimizer=th.SGD(1)), np.arange(3000)

    def count():
        for _ in range(30):
            with store.writer() as writer:
                writer.push(table, ids, np.full((3000, 8), -1))
            store.step()

    trainer = threading.Thread(target=count)
    trainer.start()
    while (snapshot := store.snapshot()).step < 30 and trainer.is_alive():
        assert (snapshot.lookup(table, ids) == snapshot.step).all()
    trainer.join()
    assert (store.snapshot().lookup(table, ids) == 30).all()


def test_saves_restore_and_are_followed(store, items, tmp_path):
    dense = {"w": np.arange(6.0).reshape(2, 3).T, "n": np.array(3, ">i8"), "on": [True]}
    follower = th.StoreFollower(tmp_path)
    train(store, items, [1, 2])
    assert store.save(tmp_path).is_full
    store.step(dense)
    train(store, items, [3])
    report = store.save(str(tmp_path), {"epoch": "2"})
    assert (report.is_full, report.rows, th.StoreFolder(tmp_path).steps()) == (False, 1, [1, 3])

    restored = th.EmbeddingStore.restore(tmp_path)
    assert follower.poll() and not follower.poll()
    for source in [restored, follower]:
        snapshot = source.snapshot()
        np.testing.assert_equal(
            snapshot.export(source.table("items")), store.snapshot().export(items)
        )
        np.testing.assert_equal(snapshot.dense, dense)
        assert snapshot.metadata == {"epoch": "2"}
    assert th.EmbeddingStore.restore(tmp_path, step=1).snapshot().dense is None
    store.snapshot().export_to(items, tmp_path / "items.safetensors")
    assert b'"weights"' in (tmp_path / "items.safetensors").read_bytes()

    with pytest.raises(FileNotFoundError, match="typo"):
        th.EmbeddingStore.restore(tmp_path / "typo")
    with pytest.raises(TypeError, match="'epoch': 2"):
        store.save(tmp_path, {"epoch": 2})
    with pytest.raises(TypeError, match="`z`"):
        store.step({"z": [1j]})
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(store.snapshot())
