"""Finds each layer's fastest kernel by measuring on a board."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorkiln.api import DEPLOYING
from tensorkiln.errors import InputError
from tensorkiln.model_file import PathLike
from tensorkiln.support.keywords import takes
from tensorkiln.tuning.callbacks import Callback, Progress, log_latency, show_table
from tensorkiln.tuning.search import Result, Search

__all__ = ["Progress", "Result", "log_latency", "show_table", "tune"]


@takes(*DEPLOYING)
def tune(
    model: PathLike,
    board: PathLike,
    output: PathLike,
    *,
    trials: int = 64,
    callbacks: Sequence[Callback] | None = None,
    **keywords: Any,
) -> Result:
    """Measures until the file `output` holds so many trials. Keywords are as for `deploy`.

    `callbacks` get the progress after each round. By default they show it as a table, and log the
    estimated latency to `output` with .log appended. With `tuning`, the search starts from the
    schedules in that file.
    """
    if trials < 1:
        raise InputError("tuning needs at least one trial")
    if callbacks is None:
        callbacks = [show_table, log_latency(Path(f"{output}.log"))]
    search = Search(model, board, Path(output), keywords)
    while search.run_round(trials):
        for callback in callbacks:
            callback(search.progress(trials))
    return search.finish()
