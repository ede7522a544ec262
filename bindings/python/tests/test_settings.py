"""Tables whose settings change, and calls that say what happened."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import tensorhold as th


def train(store, table, ids, **options):
    with store.writer() as writer:
        writer.push(table, ids, np.ones((len(ids), table.dim)))
    return store.step(**options)


@pytest.mark.parametrize(
    "optimizer",
    [
        th.SGD(0.1, momentum=0.9, nesterov=True),
        th.Adagrad(0.1, initial_accumulator_value=0.1, max_grad_norm=2),
        th.RowwiseAdagrad(0.1, eps=1e-3),
        th.Adam(0.1, betas=(0.5, 0.6), dense_eps=True),
        th.AdamW(0.1),
        th.Ftrl(0.1, beta=0.5, l1=0.1, l2=0.2),
    ],
)
def test_a_table_shows_the_settings_that_it_was_given(optimizer, tmp_path):
    store = th.EmbeddingStore()
    settings = {
        "dim": 3,
        "init": th.Normal(0.1, 0.05),
        "optimizer": optimizer,
        "dtype": "bfloat16",
        "admit_after": 2,
        "evict_idle": 9,
        "max_rows": 10,
        "evict_by": "frequency",
        "max_waiting": None,
        "frozen": True,
    }
    table = store.add_table("items", **settings)
    store.save(tmp_path)
    for source in (store, th.EmbeddingStore.restore(tmp_path), th.StoreFollower(tmp_path)):
        assert source.table("items").config == th.TableConfig(**settings, borrows_optimizer=False)
    before = table.config
    store.reconfigure(table, evict_idle=None, frozen=False)
    assert table.config == dataclasses.replace(before, evict_idle=None, frozen=False)


def test_the_codes_settings_win_on_resuming_and_the_state_stays(tmp_path):
    def run(store, max_rows):
        table = store.add_table(
            "items", 1, init=th.Zeros(), optimizer=th.Adagrad(1), max_rows=max_rows, exist_ok=True
        )
        train(store, table, [1, 2, 3])
        return store.snapshot().lookup(table, [1, 2, 3]).ravel().tolist()

    store = th.EmbeddingStore()
    assert run(store, 2) == [0, -1, -1]
    store.save(tmp_path)
    resumed = th.EmbeddingStore.restore(tmp_path)
    assert run(resumed, 3) == pytest.approx([-1, -1 - 0.5**0.5, -1 - 0.5**0.5])
    with pytest.raises(ValueError, match="`items`, its rows have 1 weights"):
        resumed.add_table("items", 2, exist_ok=True)


def test_a_bad_setting_changes_nothing():
    store = th.EmbeddingStore()
    table = store.add_table("items", 2)
    before = table.config
    for error, reason, settings in [
        (TypeError, "no setting `max_row`", {"max_row": 5}),
        (TypeError, "`frozen` must be True or False", {"frozen": "no"}),
        (ValueError, "recency or frequency, not lfu", {"evict_by": "lfu"}),
        (ValueError, "needs a `max_rows`", {"evict_by": "frequency"}),
        (ValueError, "L1 penalty", {"optimizer": th.Ftrl(0.1, l1=-1)}),
    ]:
        with pytest.raises(error, match=reason):
            store.reconfigure(table, admit_after=3, **settings)
    assert table.config == before


def test_a_follower_goes_on_through_a_drop_and_another_dtype(tmp_path):
    store = th.EmbeddingStore()
    old, kept = (store.add_table(name, 1, init=th.Zeros()) for name in ("old", "kept"))
    train(store, kept, [1])
    store.save(tmp_path)
    follower = th.StoreFollower(tmp_path)
    served, before = [follower.table(name) for name in ("old", "kept")], follower.snapshot()
    store.drop_table(old)
    store.reconfigure(kept, dtype="bfloat16")
    store.step()
    store.save(tmp_path)
    assert follower.poll()
    assert follower.snapshot().lookup(served[1], 1) == -0.010009765625
    assert before.lookup(served[1], 1) == np.float32(-0.01)
    for snapshot, table in [(follower.snapshot(), served[0]), (store.snapshot(), old)]:
        assert snapshot.table_names() == ["kept"]
        with pytest.raises(KeyError, match="`old`"):
            snapshot.lookup(table, [1])


def test_a_step_says_which_ids_it_evicted():
    store, heard = th.EmbeddingStore(), []
    table = store.add_table("items", 1, max_rows=2, evict_idle=1)
    report, evicted = train(store, table, [-1, 5, 4], return_evicted=True)
    assert (report.evicted, [*evicted], evicted["items"].tolist()) == (1, ["items"], [4])
    assert store.step(is_load=True, return_evicted=True)[1] == {}
    store.on_evict = heard.append
    store.step()
    assert [each["items"].tolist() for each in heard] == [[5, -1]]


def test_reads_say_which_ids_they_found():
    store = th.EmbeddingStore()
    a, b = store.add_table("a", 1), store.add_table("b", 2)
    train(store, a, [1]), train(store, b, [2])
    for reader in (store.snapshot(), store.writer()):
        for read, arguments, expected in [
            (reader.lookup, (a, [[1], [2]]), [[True], [False]]),
            (reader.pool, (b, [1, 2, 2], [0, 1]), [False, True, True]),
            (reader.pool_many, ([a, b], [[1, 1], [2, 2]]), [[True, False], [False, True]]),
            (reader.pool_many, ([a, b], [1, 2, 1, 2, 1], [0, 2, 3, 3, 5]), [1, 0, 1, 1, 0]),
        ]:
            rows, found = read(*arguments, return_found=True)
            assert found.tolist() == expected and np.array_equal(rows, read(*arguments))


def test_an_assignment_can_keep_the_optimisers_state():
    store = th.EmbeddingStore()
    table = store.add_table("items", 1, optimizer=th.Adagrad(1))
    train(store, table, [1, 2])
    with store.writer() as writer:
        writer.assign(table, [1], [[0]], keep_state=True)
        writer.assign(table, [2], [[0]])
    train(store, table, [1, 2])
    assert store.snapshot().export(table)[1].ravel() == pytest.approx([-(0.5**0.5), -1])


def test_missing_texts_get_the_id_that_is_given():
    tea = int(th.hash_ids("tea"))
    for texts in [
        ["tea", None, float("nan"), np.float32("nan")],
        pd.Series(["tea", None, None, None], dtype="string"),
        pd.Series(["tea", None, None, None], dtype="category"),
        pd.Series(["tea", pd.NaT, pd.NA, None], dtype=object),
        np.ma.array(["tea"] * 4, mask=[0, 1, 1, 1]),
    ]:
        assert th.hash_ids(texts, missing=-1).tolist() == [tea, -1, -1, -1]
        with pytest.raises(TypeError, match="give `missing`"):
            th.hash_ids(texts)
    with pytest.raises(TypeError, match=r"one value is 1\.5$"):
        th.hash_ids([None, 1.5], missing=0)
