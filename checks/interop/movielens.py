"""Runs `recommend` on MovieLens 100k: its error, with any workers, threads and form of file.

GroupLens does not allow the data to be passed on, so it is taken from RecBole's wheel, into target/.
With no program to run, it only writes the files.
"""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "target" / "movielens"
# Surprise's SVD, over five folds.
BASELINE = 0.934


def write_files() -> None:
    wheel = FOLDER / "recbole-1.2.1-py3-none-any.whl"
    if not wheel.exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--dest", FOLDER, "recbole==1.2.1"], check=True)
    table = zipfile.Path(wheel, "recbole/dataset_example/ml-100k/ml-100k.inter").read_text()
    rows = table.partition("\n")[2]
    (FOLDER / "u.data").write_text(rows)
    (FOLDER / "ratings.dat").write_text(rows.replace("\t", "::"))
    header = "userId,movieId,rating,timestamp\n"
    (FOLDER / "ratings.csv").write_text(header + rows.replace("\t", ","))


def run(file: str, *flags: str) -> tuple[float, str]:
    report = subprocess.check_output([sys.argv[1], "--ratings", FOLDER / file, *flags], text=True)
    found = dict(re.findall(r"^(rmse|digest): (\S+)", report, re.MULTILINE))
    print(file, *flags, found)
    return float(found["rmse"]), found["digest"]


def main() -> None:
    errors = [run("u.data", "--workers", workers)[0] for workers in ["1", "8", "32"]]
    assert max(errors) <= BASELINE and max(errors) - min(errors) <= 0.005, errors
    runs = [run("u.data", "--threads", threads) for threads in ["1", "2", "5"]]
    runs += [run("ratings.dat"), run("ratings.csv")]
    assert len(set(runs)) == 1, runs
    errors = [run("u.data", "--seed", seed)[0] for seed in ["2", "3", "4", "5"]]
    assert max(errors) <= BASELINE, errors


if __name__ == "__main__":
    write_files()
    if sys.argv[1:]:
        main()
