"""Prints what 64 trials gain over the default schedules, and how near they get from poor ones."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cases import MLPERF_TINY, Case

import tensorkiln as tk
from tensorkiln.boards import find_board
from tensorkiln.compiler.trials import find_tasks
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options
from tensorkiln.records import Records, TaskRecord

MODELS = (*MLPERF_TINY, "inverted_residuals", "odd_channels", "one_dimension")
TRIALS = 64


def write_poorest(model: Path, board: str, path: Path) -> None:
    """For each task, the schedule that the compiler expects to be slowest."""
    file, cpu = ModelFile.read(model), str(find_board(board).cpu)
    records = Records(cpu=cpu, board=board, model=model.stem, model_id=file.id)
    for task in find_tasks(file, Options.resolve(file, cpu, hardware={"flash_wait_states": 0})):
        poorest = max(task.candidates.values(), key=lambda candidate: candidate.cycles).key
        records.tasks[task.name] = TaskRecord(start=poorest, best=poorest)
    records.save(path)


def row(name: str, board: str) -> str:
    model = Case(name, str(find_board(board).cpu)).path()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tuned = tk.tune(model, board, folder / "tuned.json", trials=TRIALS, callbacks=[])
        write_poorest(model, board, poor := folder / "poor.json")
        again = tk.tune(
            model, board, folder / "again.json", trials=TRIALS, callbacks=[], tuning=poor
        )
    shares = [n / tuned.start_cycles for n in (tuned.cycles, again.start_cycles, again.cycles)]
    cells = [f"`{name}`", board, f"{tuned.start_cycles:,}", *(f"{share:.3f}" for share in shares)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--board", default="qemu-m4")
    options = parser.parse_args()
    models = [name for name in options.models if Case(name, "").is_available]
    print("| Model | Board | Default | Tuned | Poor start | Tuned from there |")
    print("|---|---|--:|--:|--:|--:|")
    with ProcessPoolExecutor() as pool:
        for line in pool.map(row, models, [options.board] * len(models)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
