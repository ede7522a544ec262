import re
import runpy

import numpy as np
import pytest

import tensorhold as th


@pytest.fixture
def run(example, capsys):
    main = runpy.run_path(example)["main"]

    def run(*arguments):
        main([*map(str, arguments), "--batch", "256"])
        return capsys.readouterr().out

    return run


def saved(folder):
    store = th.EmbeddingStore.restore(folder)
    return store.snapshot().export(store.table("movies")), store.snapshot().dense


def test_it_learns_and_resumes_to_the_same_bits(run, ratings, tmp_path):
    unbroken = run(ratings, "--epochs", 4, "--checkpoint", tmp_path / "unbroken")
    assert float(re.findall(r"error (\S+)", unbroken)[-1]) < 0.4  # The ratings' deviation is 1.15.
    run(ratings, "--epochs", 2, "--checkpoint", tmp_path / "stopped")
    resumed = run(ratings, "--epochs", 4, "--checkpoint", tmp_path / "stopped")
    assert resumed.splitlines() == ["resuming after epoch 2", *unbroken.splitlines()[2:]]
    np.testing.assert_equal(saved(tmp_path / "stopped"), saved(tmp_path / "unbroken"))
    with pytest.raises(SystemExit, match='"seed": "1"'):
        run(ratings, "--seed", 2, "--checkpoint", tmp_path / "stopped")


def test_each_of_movielenss_files_reads_alike(run, ratings, tmp_path):
    text, expected = ratings.read_text(), run(ratings, "--epochs", 1)
    header = "\ufeffuserId,movieId,rating,timestamp\n"
    for name, contents in [
        ("ratings.csv", (header + text.replace("\t", ",")).replace("\n", "\r\n")),
        ("ratings.dat", text.replace("\t", "::")),
    ]:
        (tmp_path / name).write_bytes(contents.encode())
        assert run(tmp_path / name, "--epochs", 1) == expected
    ratings.write_text(text + "7\t8\t\t9\n")
    with pytest.raises(SystemExit, match="u.data: .* no line without one"):
        run(ratings)
