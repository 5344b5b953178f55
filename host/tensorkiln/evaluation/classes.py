"""Which of a model's classes each label stands for."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tensorkiln.datafiles.truth import Answers
from tensorkiln.errors import InputError
from tensorkiln.tensors import Array, TensorSpec

_MOST_CLASSES = 4096  # of a model whose output is a class's number, and so does not tell
_SPLITS = set("train training test testing val valid validation dev eval".split())
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")
_GIVE_LABELS = "Give --labels FILE, with all of the model's classes in its order, one on each line."


def gives_class_number(output: TensorSpec) -> bool:
    return output.count == 1 and output.scale is None and np.dtype(output.dtype).kind != "f"


@dataclass(frozen=True)
class Classes:
    """What the model and the user say of the classes, before any label is looked at."""

    count: int | None
    own: Sequence[str] = ()  # the model's names
    given: Sequence[str] = ()  # by --labels
    codes: Sequence[int] | None = None  # what the output gives for each, if not its place
    are_values: bool = False  # whether the model gives its labels as they were in training

    @classmethod
    def of(cls, outputs: Sequence[TensorSpec], place: int, given: Sequence[str] | None) -> Self:
        """A classical model gives its label first, and its scores may name or count the classes."""
        output, codes = outputs[place], None
        own, count = output.classes, len(output.classes) or max(output.count, 2)
        has_label = any(map(gives_class_number, outputs))
        if gives_class_number(output) and not own:
            own = next((each.classes for each in outputs if each.classes), ())
            count = len(own)
            if own and all(map(_WHOLE.fullmatch, own)):
                codes = [int(_canonical(name)) for name in own]
        if given is not None and count not in (0, len(given)):
            raise InputError(
                f"--labels names {len(given):,} classes, but output {output} has {count:,}"
            )
        if given is not None and not has_label:  # these were only recorded, from an earlier guess
            own = ()
        return cls(count or None, own, given or (), codes, has_label and len(outputs) > 1)

    @property
    def names(self) -> Sequence[str]:
        """To show, in the model's order."""
        is_reordered = set(self.given) == set(self.own)
        return self.own if is_reordered else self.given or self.own

    def in_titles(self, titles: Sequence[str]) -> list[str] | None:
        """The class that each column is named for, perhaps after a prefix as pandas adds one."""
        names = sorted(self.names, key=len, reverse=True)
        found = [next((n for n in names if f"_{t}".endswith(f"_{n}")), "") for t in titles]
        return found if titles and sorted(found) == sorted(names) else None


@dataclass(frozen=True)
class Numbering:
    names: list[str]
    codes: Sequence[int] | None = None  # as in Classes
    is_guess: bool = False  # whether only the model's answers can tell that none is missing


def numbering(
    answers: Answers, output: TensorSpec, classes: Classes, are_places: bool = False
) -> tuple[Array, Numbering]:
    """Each label's place among the classes. The model's own names decide before any other rule."""
    source = answers.source
    labels = [_composed(str(label)) for label in answers.values.tolist()]
    known = Numbering(list(classes.names), classes.codes)
    for names in () if are_places else filter(None, (classes.own, classes.given)):
        if (places := _places(labels, names)) is not None:
            return places, known
    if answers.are_folders:
        _check_splits(set(labels), source)
    are_numbers = all(map(_WHOLE.fullmatch, set(labels)))
    has_numerals = classes.own and all(map(_WHOLE.fullmatch, classes.own))
    if classes.names and not are_places and (has_numerals or not are_numbers):
        unknown = min(set(labels) - set(map(_composed, classes.names)))
        namer = "--labels" if classes.given else f"the model ({_shown(classes.own)})"
        raise InputError(f"{source} has the class {unknown!r}, which {namer} does not name")
    if not are_numbers:
        return _alphabetical(labels, source, output, classes.count)
    numbers = np.array([int(_canonical(label)) for label in labels])
    if answers.are_folders and not (classes.names or classes.are_values):
        if len(set(labels)) == classes.count and _sort_alike(labels):
            return _alphabetical(labels, source, output, classes.count)
        _check_digits(labels, source, classes.count)
    return _by_number(numbers, source, output, classes)


def check_answers(found: Numbering, truth: Array, chosen: Array, output: TensorSpec) -> None:
    """An output that is a class's number does not say which classes it has, but its answers do."""
    if not found.is_guess or not chosen.size:
        return
    given = set(chosen.tolist())
    if all(map(_WHOLE.fullmatch, found.names)):
        labels = {int(found.names[place]) for place in truth.tolist()}
        if min(given) < min(labels) and (min(given) < 0 or max(given) < max(labels)):
            raise InputError(
                f"output {output} gives the classes {_shown(map(str, sorted(given)))}, but the "
                f"labels are {_shown(map(str, sorted(labels)))}. Write them as the model does, or "
                "list the model's classes in its order with --labels FILE."
            )
    elif given != set(range(len(found.names))):
        raise InputError(
            f"the labels have {len(found.names):,} classes ({_shown(found.names)}), but output "
            f"{output} gives the numbers {_shown(map(str, sorted(given)))}, so some class may be "
            f"missing from the data. {_GIVE_LABELS}"
        )


def _places(labels: list[str], names: Sequence[str]) -> Array | None:
    for spelled in (_composed, _canonical):
        places = {spelled(name): place for place, name in enumerate(names)}
        if all(spelled(label) in places for label in set(labels)):
            return np.array([places[spelled(label)] for label in labels])
    return None


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # a Mac's folder names have accents apart


def _canonical(name: str) -> str:
    """The same for 7, 07 and 7.0, and for True and 1."""
    name = {"true": "1", "false": "0"}.get(name.lower(), name)
    return str(int(name.partition(".")[0])) if _WHOLE.fullmatch(name) else _composed(name)


def _shown(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:12]) + (", …" if len(listed) > 12 else "")


def _check_splits(folders: set[str], source: str) -> None:
    """One `train` among other names may be the vehicle."""
    words = {name: re.findall("[a-z]+", name.lower()) for name in folders}
    splits = sorted(name for name in folders if _SPLITS.intersection(words[name]))
    if len(splits) >= min(2, len(folders)):
        raise InputError(
            f"{source} has the subfolders {_shown(splits)}, which are parts of a data set and no "
            "classes; give one of them as the input. If they are classes, list them with --labels."
        )


def _sort_alike(labels: list[str]) -> bool:
    return sorted(set(labels)) == sorted(set(labels), key=lambda name: int(_canonical(name)))


def _check_digits(labels: list[str], source: str, count: int | None) -> None:
    """Keras and torchvision sort such folders as text, and other programs as numbers."""
    numbers, widths = {int(_canonical(label)) for label in labels}, set(map(len, labels))
    if min(numbers) != 0 or len(widths) > 1 or (count or 0) > 10 ** max(widths):
        raise InputError(
            f"{source} has subfolders named by digits, which could be the classes' numbers, or "
            f"names that training sorted as text ({_shown(sorted(set(labels)))}), as Keras and "
            f"torchvision do. {_GIVE_LABELS}"
        )


def _by_number(
    numbers: Array, source: str, output: TensorSpec, classes: Classes
) -> tuple[Array, Numbering]:
    limit = classes.count or len(classes.names)
    present = np.unique(numbers)
    if output.count == 1 and limit == 2 and present.tolist() == [-1, 1]:  # by a score's sign
        return (numbers > 0).astype(np.int64), Numbering(list(classes.names) or ["-1", "1"])
    if not limit and (present[0] < 0 or present[-1] >= _MOST_CLASSES):
        found = Numbering(list(map(str, present)), present.tolist(), is_guess=True)
        return np.searchsorted(present, numbers), found
    if limit and (outside := np.flatnonzero((numbers < 0) | (numbers >= limit)).tolist()):
        hint = ""
        if output.count == 1 and not gives_class_number(output):
            hint = ". For regression, give the targets as floats"
        elif (present[0], present[-1]) == (1, limit):
            hint = ". They seem to count from 1; if so, list them with --labels FILE"
        raise InputError(
            f"{source} has the label {numbers[outside[0]]} for sample {outside[0]}, out of range "
            f"for output {output}, whose classes go from 0 to {limit - 1}{hint}"
        )
    names = list(classes.names or map(str, range(limit or present[-1] + 1)))
    return numbers, Numbering(names, classes.codes, is_guess=not limit)


def _alphabetical(
    labels: list[str], source: str, output: TensorSpec, count: int | None
) -> tuple[Array, Numbering]:
    """As Keras and torchvision number them."""
    names = sorted(set(labels))
    if count and len(names) != count:
        raise InputError(
            f"{source} has {len(names):,} classes ({_shown(names)}), but output {output} has "
            f"{count:,}. {_GIVE_LABELS}"
        )
    places = {name: place for place, name in enumerate(names)}
    return np.array([places[label] for label in labels]), Numbering(names, is_guess=not count)
