"""How the rule, the learning rate and the size of a round act, for several numbers of workers."""

from trainers import Bench, Job

# The rule, the learning rate, and the rounds in an epoch.
SETTINGS = [
    ("adasum", 0.05, 8),
    ("adasum", 0.1, 8),
    ("adasum", 0.2, 8),
    ("mean", 0.1, 8),
    ("mean", 0.3, 8),
    ("sum", 0.025, 8),
    ("sum", 0.1, 8),
    ("adasum", 0.1, 2),
    ("adasum", 0.1, 32),
    ("adasum", 0.1, 128),
]


def print_advice(bench: Bench, crews: tuple[int, ...]) -> None:
    """Print WordSim-353, SimLex-999 and the seconds of one run for each setting and crew."""
    print("\n| Rule | Rate | Rounds an epoch |", *(f"{workers} workers |" for workers in crews))
    print("|---|--:|--:|" + "--:|" * len(crews))
    for rule, lr, rounds in SETTINGS:
        cells = []
        for workers in crews:
            words = max(100, -(-bench.words // (workers * rounds)))
            run = bench.run(Job(lr=lr, seed=1, workers=workers, rule=rule, round_words=words))
            cells.append(
                f"{run.wordsim:.2f}, {run.simlex:.2f}, {run.seconds:.1f} s" if run else "diverged"
            )
        print(f"| {rule} | {lr} | {rounds} | {' | '.join(cells)} |", flush=True)
