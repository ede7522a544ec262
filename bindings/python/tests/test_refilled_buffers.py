"""Calls on arrays that a loader's thread is refilling.

Each assertion holds under any interleaving. The rounds only make it likely that a call which
checks an array and then reads it again is caught.
"""

import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import tensorhold as th

ROUNDS, COUNT = 60, 50_000


@pytest.fixture
def table(store):
    return store.add_table("table", 4, init=th.Zeros(), optimizer=th.SGD(1))


@contextmanager
def flickering(part, other):
    """Another thread keeps filling `part` of an array with `other` and with what it had."""
    usual, stop = part.copy(), threading.Event()

    def refill():
        while not stop.is_set():
            part[...] = other
            part[...] = usual

    loader = threading.Thread(target=refill)
    loader.start()
    try:
        yield
    finally:
        stop.set()
        loader.join()


@pytest.mark.parametrize("call", ["assign", "push", "push_pooled", "weights"])
def test_a_nan_that_comes_and_goes_is_refused_or_never_seen(store, table, call):
    ids, rows, weights = np.arange(COUNT), np.ones((COUNT, 4), "f"), np.ones(COUNT, "f")
    with flickering(weights[-1:] if call == "weights" else rows[-1], np.nan):
        for _ in range(ROUNDS):
            with suppress(ValueError), store.writer() as writer:
                if call in ("assign", "push"):
                    getattr(writer, call)(table, ids, rows)
                else:
                    writer.push_pooled(table, ids, ids, rows, per_sample_weights=weights)
            store.step()
            assert np.isfinite(store.snapshot().lookup(table, ids[-1])).all()


@pytest.mark.parametrize("call", ["snapshot", "writer", "push_pooled"])
def test_offsets_that_come_and_go_are_refused_or_never_seen(store, table, call):
    ids, offsets, ones = np.arange(COUNT), np.arange(COUNT), np.ones((COUNT, 4), "f")
    with store.writer() as writer:
        writer.assign(table, ids, ones)
    store.step()
    with flickering(offsets[COUNT // 2 :][:1], 2**40):
        for _ in range(ROUNDS):
            with suppress(ValueError):
                if call == "push_pooled":
                    with store.writer() as writer:
                        writer.push_pooled(table, ids, offsets, ones)
                else:
                    assert (getattr(store, call)().pool(table, ids, offsets) == 1).all()
            assert store.step().updated in (0, COUNT)


@pytest.mark.parametrize("reader", ["snapshot", "writer"])
def test_an_id_that_changes_reads_as_one_of_its_values(store, table, reader):
    with store.writer() as writer:
        writer.assign(table, [1, 2], [[1] * 4, [2] * 4])
    store.step()
    ids = np.ones(4 * COUNT, np.int64)
    with flickering(ids, 2):
        for _ in range(ROUNDS):
            assert np.isin(getattr(store, reader)().lookup(table, ids), [1, 2]).all()
