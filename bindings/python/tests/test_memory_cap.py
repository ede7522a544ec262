"""Each call whose memory follows its input, in a process of its own, under caps that rise."""

import os
import subprocess
import sys

import pytest

# The first cap is too low for any of the calls, and each later one lets it get a little further.
PROGRAM = """
import contextlib, resource
import numpy as np
import tensorhold as th

th.set_num_threads(2)
store = th.EmbeddingStore()
table = store.add_table("table", 1)
ids, few = np.arange(2**21), np.arange(2**17)
rows, texts = np.ones((len(ids), 1), "f"), np.full(2**18, b"text", object)
dense = {{"numbers": ids, "flags": np.ones(2**21, bool)}}
with store.writer() as writer:
    writer.assign(table, few, rows[few])
store.step(dense)
snapshot, writer = store.snapshot(), store.writer()
{prepare}

usual, refusals = resource.getrlimit(resource.RLIMIT_AS), 0
with open("/proc/self/statm") as sizes:
    size = int(sizes.read().split()[0]) * resource.getpagesize()

# Uses up the memory that the allocator has free, which the cap does not count as new.
resource.setrlimit(resource.RLIMIT_AS, (size, usual[1]))
ballast = []
with contextlib.suppress(MemoryError):
    while True:
        ballast.append(bytes(50_000))
# One hole is left for buffers of a fixed size, such as a file's, which cannot be refused.
del ballast[:1]

while True:
    resource.setrlimit(resource.RLIMIT_AS, (size + int(600_000 * 1.25**refusals), usual[1]))
    try:
        {call}
        break
    except MemoryError:
        refusals += 1
resource.setrlimit(resource.RLIMIT_AS, usual)
print(refusals)
"""
SAVE = "folder = th.StoreFolder('.'); folder.save(snapshot)"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("call", "prepare"),
    [
        ("snapshot.contains(table, ids)", ""),
        ("snapshot.rank_of(ids)", ""),
        ("snapshot.lookup(table, ids)", ""),
        ("snapshot.pool(table, ids, ids, per_sample_weights=rows[:, 0])", ""),
        ("snapshot.ids(table)", ""),
        ("snapshot.export(table)", ""),
        ("snapshot.dense", ""),
        ("writer.lookup(table, ids)", "th.set_num_threads(8)"),
        ("writer.pool(table, ids, ids)", ""),
        ("writer.push(table, ids, rows)", ""),
        ("writer.push_pooled(table, ids, ids, rows)", ""),
        ("writer.assign(table, ids, rows)", ""),
        ("writer.remove(table, ids)", ""),
        ("store.fetch({table: ids})", ""),
        ("store.step(dense)", ""),
        ("store.step()", "writer.push(table, few - 2**17, rows[few]); writer.commit()"),
        ("th.hash_ids(texts)", ""),
        ("store.save('.')", ""),
        ("folder.save(snapshot)", SAVE),
        ("th.EmbeddingStore.restore('.')", SAVE),
        ("follower.poll()", f"follower = th.StoreFollower('.'); {SAVE}"),
        ("assert not folder.verify().damaged", SAVE),
        ("snapshot.export_to(table, 'table.safetensors')", ""),
    ],
)
def test_a_call_raises_memory_error_until_it_has_enough(call, prepare, tmp_path):
    # With these, glibc reserves no memory for threads, and returns each large block once it is freed.
    allocator = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(call=call, prepare=prepare)],
        env={**os.environ, **allocator, "RUST_BACKTRACE": "0"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) > 0
