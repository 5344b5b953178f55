"""What a user can say about how a model is scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.datafiles.conversion import Conversion, names
from tensorkiln.model_file import PathLike
from tensorkiln.support.keywords import option


@dataclass(frozen=True)
class Scoring:
    labels: PathLike | Sequence[str] | None = option(
        "Names the classes in the model's order, one on each line. Without it, the model's own "
        "names count, or else those in the truth are numbered alphabetically.",
        type=Path,
        metavar="FILE",
    )
    truth_column: Sequence[str] | None = option(
        "Takes the labels from this column of a table, or from several for a regression.",
        check=names,
        metavar="NAME,…",
        page="evaluating.md#labels",
    )
    output_name: str | None = option("Scores this output, and not the first.", metavar="NAME")
    keep_state: bool = option(
        "Carries a model's state from each sample to the next, as in a stream.", default=False
    )


EXAMINING = (Conversion, Scoring)
