import re
import runpy
import subprocess
import sys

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


ROWS = [(user, 100 + user, user / 2) for user in range(1, 7)]


def write_csv(folder, header, row):
    lines = [row.format(n=n, u=u, m=m, r=r) for n, (u, m, r) in enumerate(ROWS)]
    (folder / "ratings.csv").write_text("\n".join([header, *lines]))
    return folder / "ratings.csv"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",userId,movieId,rating", "{n},{u},{m},{r}"),
        ("Rating,title,item_id,User ID", '{r},"Kolya, The",{m},{u}'),
        ("userId,movieId,rating,timestamp", "{u},{m},{r},881250949,"),
        ("", "{u},{m},{r},881250949"),
    ],
)
def test_columns_are_read_by_name(example, tmp_path, header, row):
    ratings = runpy.run_path(example)["read"](write_csv(tmp_path, header, row))
    assert list(zip(*(column.tolist() for column in ratings), strict=True)) == ROWS


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("id,uid,iid,y", "{n},{u},{m},{r}", "needs a header"),
        ("0,1,2", "{u},{m},{r}", "needs a header"),
        ("", "{n},{u},{m},{r}", "needs a header"),
        ("user,movie,rating,rating", "{u},{m},3.9,{r}", "needs a header"),
        ("user,movie,rating", "{u},{m},3,5", "does not match length of data"),
        ("user,movie,rating", "{u},{r},{m}", "whole numbers"),
        ("user,movie,rating,review", '{u},{m},{r},"odd', "a quote runs past its line"),
    ],
)
def test_a_file_that_leaves_doubt_is_refused(run, tmp_path, header, row, cause):
    with pytest.raises(SystemExit, match=cause):
        run(write_csv(tmp_path, header, row))


def test_two_servers_end_on_the_trainers_recommendation(example, ratings, tmp_path):
    folders = ["--checkpoint", tmp_path / "model", "--cache", tmp_path / "cache"]
    command = [
        sys.executable,
        example.with_name("serve_two_towers.py"),
        ratings,
        *folders,
        "--epochs",
        "3",
    ]
    report = subprocess.check_output(command, text=True)
    (trainers,) = re.findall(r"^for user .*", report, re.MULTILINE)
    assert f"server 0, step 10, {trainers}" in report and "server 1, step 10, " in report
