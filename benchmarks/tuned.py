"""Prints what 64 trials gain over the default schedules."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cases import MLPERF_TINY, Case

import tensorkiln as tk
from tensorkiln.boards import find_board

MODELS = (*MLPERF_TINY, "inverted_residuals", "odd_channels", "one_dimension")
TRIALS = 64


def row(name: str, board: str) -> str:
    model = Case(name, str(find_board(board).cpu)).path()
    with tempfile.TemporaryDirectory() as scratch:
        tuned = tk.tune(model, board, Path(scratch, "tuned.json"), trials=TRIALS, callbacks=[])
    return f"| `{name}` | {tuned.start_cycles:,} | {tuned.cycles / tuned.start_cycles:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--board", default="qemu-m4")
    options = parser.parse_args()
    models = [name for name in options.models if Case(name, "").is_available]
    print("| Model | Default | Tuned |")
    print("|---|--:|--:|")
    with ProcessPoolExecutor() as pool:
        for line in pool.map(row, models, [options.board] * len(models)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
