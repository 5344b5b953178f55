"""An evaluation as one HTML page that needs nothing else."""

from pathlib import Path

import numpy as np

from tensorkiln.evaluation.report import Evaluation
from tensorkiln.evaluation.scores import Classification
from tensorkiln.support.pages import write_page


def save(result: Evaluation, path: Path) -> None:
    names, matrix = [], []
    if isinstance(result.score, Classification):
        whole = result.score.confusion
        used = np.flatnonzero(whole.any(axis=0) | whole.any(axis=1))
        names, matrix = [result.score.names[i] for i in used], whole[np.ix_(used, used)].tolist()
    write_page(path, "evaluation/page.html", result=result, names=names, matrix=matrix)
