"""The size of the pool, which a launcher limits through the environment."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, tensorhold as th
{prepare}
before = len(os.listdir("/proc/self/task"))
store = th.EmbeddingStore()
table, writer = store.add_table("items", 64), store.writer()
writer.push(table, [1], writer.lookup(table, [1]))
writer.commit()
store.step()
assert len(os.listdir("/proc/self/task")) == before, "a small step has started threads"
store.writer().pool_many([table, table], [[id, id] for id in range(25_000)])
print(th.get_num_threads(), len(os.listdir("/proc/self/task")) - before)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def threads(prepare="", **variables):
    """The number that a new process reports, which its first large call must start unless it is 1."""
    usual = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    environment = usual | {f"{name}_NUM_THREADS": value for name, value in variables.items()}
    command = [sys.executable, "-c", PROGRAM.format(prepare=prepare)]
    reported, started = subprocess.check_output(command, env=environment).split()
    assert started == (b"0" if reported == b"1" else reported)
    return int(reported)


def test_the_call_wins_over_rayons_variable_and_that_over_openmps():
    assert threads(OMP="1") == 1
    assert threads(OMP=" 7, 2") == 7
    assert threads(RAYON="5", OMP="1") == 5
    assert threads("th.set_num_threads(3)", RAYON="5", OMP="1") == 3


def test_a_value_that_is_no_positive_number_counts_as_unset():
    assert threads(RAYON="0", OMP="7") == threads(RAYON="many", OMP="7") == 7
    assert threads(RAYON="", OMP="-1") == threads()
