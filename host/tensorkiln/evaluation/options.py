"""What a user can say about how a model is scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.datafiles import Conversion
from tensorkiln.model_file import PathLike
from tensorkiln.support.keywords import option


@dataclass(frozen=True)
class Scoring:
    labels: PathLike | Sequence[str] | None = option(
        "Names the classes in the model's order, one on each line. Without it, names in the truth "
        "are numbered alphabetically.",
        type=Path,
        metavar="FILE",
    )
    output_name: str | None = option("Scores this output, and not the first.", metavar="NAME")
    keep_state: bool = option(
        "Carries a model's state from each sample to the next, as in a stream.", default=False
    )


EXAMINING = (Conversion, Scoring)
