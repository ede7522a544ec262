"""Train word vectors on the gcide dictionary with tensorhold and with gensim, in turns.

Both get the same text and settings. Speed is the corpus's words (before rare words are
dropped and frequent ones thinned) times the epochs, over the wall time of the training
loop alone. Start this through `run`, which sets up gensim.
"""

import argparse
import gzip
import importlib
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

# gensim has no type information. Importing it by name says so once, here.
gensim: Any = importlib.import_module("gensim")

ROOT = Path(__file__).resolve().parents[2]
SCRATCH = ROOT / "target" / "word2vec-bench"
WORDS_PER_LINE = 1000
DIM, WINDOW, NEGATIVE, SAMPLE, MIN_COUNT = 100, 5, 5, 1e-3, 5


@dataclass(frozen=True)
class Job:
    """What both trainers are asked to do."""

    corpus: Path
    words: int
    epochs: int
    threads: int


@dataclass(frozen=True)
class Result:
    """The speed of one run and the quality of its vectors."""

    words_per_second: float
    vocabulary: int
    wordsim: float
    simlex: float


def prepare_corpus(dictionary: Path, corpus: Path) -> int:
    """Write the dictionary's words, less pronunciations and notes; return how many."""
    text = gzip.decompress(dictionary.read_bytes())
    text = re.sub(rb"\\[^\\\n]*\\", b"", text)
    text = re.sub(rb"\[[^]\n]*\]", b"", text)
    words = re.findall(rb"[a-z]+", text.lower())
    with corpus.open("wb") as file:
        for start in range(0, len(words), WORDS_PER_LINE):
            file.write(b" ".join(words[start : start + WORDS_PER_LINE]) + b"\n")
    return len(words)


def evaluate(job: Job, seconds: float, vectors: Any) -> Result:
    """Score vectors by Spearman's correlation with the ratings that gensim ships."""

    def correlation(name: str) -> float:
        ratings = Path(gensim.__file__).parent / "test" / "test_data" / name
        _, spearman, _ = vectors.evaluate_word_pairs(str(ratings))
        return float(spearman.statistic)

    return Result(
        words_per_second=job.words * job.epochs / seconds,
        vocabulary=len(vectors),
        wordsim=correlation("wordsim353.tsv"),
        simlex=correlation("simlex999.txt"),
    )


def run_tensorhold(job: Job, workers: int, sampling: str, strata: int, seed: int) -> Result:
    """Run the example at its default learning rate, and load its output with gensim."""
    output = SCRATCH / "vectors.txt"
    flags = {
        "corpus": job.corpus,
        "output": output,
        "epochs": job.epochs,
        "threads": job.threads,
        "workers": workers,
        "sampling": sampling,
        "strata": strata,
        "seed": seed,
        "dim": DIM,
        "window": WINDOW,
        "negative": NEGATIVE,
        "sample": SAMPLE,
        "min-count": MIN_COUNT,
    }
    command = ["cargo", "run", "--quiet", "--release", "--example", "word2vec", "--"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    report = subprocess.check_output(command, cwd=ROOT, text=True)
    fields = dict(re.findall(r"^(\w[\w ]*): (\S+)", report, re.MULTILINE))
    if int(fields["corpus words"]) != job.words:
        sys.exit(f"tensorhold read {fields['corpus words']} words of {job.words}")
    vectors = gensim.models.KeyedVectors.load_word2vec_format(str(output))
    return evaluate(job, float(fields["training seconds"]), vectors)


def run_gensim(job: Job, rate: float, seed: int) -> Result:
    """Run gensim from `corpus_file`, its fastest mode, which takes no Python lock."""
    model = gensim.models.Word2Vec(
        sg=1,
        workers=job.threads,
        alpha=rate,
        seed=seed,
        vector_size=DIM,
        window=WINDOW,
        negative=NEGATIVE,
        sample=SAMPLE,
        min_count=MIN_COUNT,
    )
    model.build_vocab(corpus_file=str(job.corpus))
    if model.corpus_total_words != job.words:
        sys.exit(f"gensim read {model.corpus_total_words} words of {job.words}")
    started = time.perf_counter()
    model.train(corpus_file=str(job.corpus), total_words=job.words, epochs=job.epochs)
    return evaluate(job, time.perf_counter() - started, model.wv)


def print_summary(results: dict[str, list[Result]]) -> None:
    """Print each trainer's medians, and the range of its speed, as a Markdown table."""
    median = statistics.median
    baseline = median(run.words_per_second for run in results["gensim"])
    print("\n| trainer | words/s | range | times gensim | WordSim-353 | SimLex-999 |")
    print("|---|---|---|---|---|---|")
    for name, runs in results.items():
        speeds = [run.words_per_second for run in runs]
        print(
            f"| {name} | {median(speeds):,.0f} "
            f"| {min(speeds):,.0f} to {max(speeds):,.0f} "
            f"| {median(speeds) / baseline:.1f} "
            f"| {median(run.wordsim for run in runs):.3f} "
            f"| {median(run.simlex for run in runs):.3f} |"
        )


def positive(text: str) -> int:
    """Parse a count of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--repeats", type=positive, default=3, help="runs each, seeded 1, 2, ...")
    add("--epochs", type=positive, default=3, help="passes over the corpus")
    add("--threads", type=positive, default=2, help="our threads and gensim's workers")
    add("--workers", type=positive, default=8, help="our logical workers")
    add("--gensim-lr", type=float, default=0.1, help="gensim's first learning rate")
    add(
        "--dictionary",
        type=Path,
        default=Path("/usr/share/dictd/gcide.dict.dz"),
        help="the gcide dictionary in dictd's format",
    )
    arguments = parser.parse_args()
    if not arguments.dictionary.is_file():
        parser.error(f"no {arguments.dictionary}; run `apt-get install dict-gcide`")
    return arguments


def main() -> None:
    """Prepare the corpus, run the trainers in turns and print the results."""
    arguments = parse_arguments()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    corpus = SCRATCH / "gcide.txt"
    words = prepare_corpus(arguments.dictionary, corpus)
    job = Job(corpus, words, arguments.epochs, arguments.threads)
    print(f"gcide: {words:,} words; {job.epochs} epochs on {job.threads} threads")
    print(f"gensim {gensim.__version__}; load before starting {os.getloadavg()[0]:.2f}")

    ours = partial(run_tensorhold, job, arguments.workers)
    trainers: dict[str, Callable[[int], Result]] = {
        "tensorhold, shared negatives": partial(ours, "shared", 8),
        "tensorhold, shared negatives, one stratum": partial(ours, "shared", 1),
        "tensorhold, negatives per pair": partial(ours, "per-pair", 8),
        "gensim": partial(run_gensim, job, arguments.gensim_lr),
    }
    results: dict[str, list[Result]] = {name: [] for name in trainers}
    for seed in range(1, arguments.repeats + 1):
        for name, train in trainers.items():
            result = train(seed)
            results[name].append(result)
            print(
                f"seed {seed}, {name}: {result.words_per_second:,.0f} words/s, "
                f"WordSim-353 {result.wordsim:.3f}, SimLex-999 {result.simlex:.3f}, "
                f"load {os.getloadavg()[0]:.2f}",
                flush=True,
            )
    if len({run.vocabulary for runs in results.values() for run in runs}) != 1:
        sys.exit("the trainers kept different vocabularies, so their work differs")
    print_summary(results)


if __name__ == "__main__":
    main()
