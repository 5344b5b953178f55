"""A profile as one HTML page that needs nothing else."""

from pathlib import Path

from tensorkiln.profiling.report import Profile
from tensorkiln.support.folders import check_file, write_file
from tensorkiln.support.templating import render

_SIGNATURE = b"<!-- Written by Tensorkiln -->"


def check_destination(path: Path) -> None:
    check_file(path, _is_ours)


def save(profile: Profile, path: Path) -> None:
    layers = profile.layers
    peak = max(range(len(layers)), key=lambda index: layers[index]["live_bytes"], default=None)
    text = render("profile/page.html", profile=profile, layers=layers, peak=peak)
    write_file(path, text + _SIGNATURE + b"\n", _is_ours)


def _is_ours(path: Path) -> bool:
    return _SIGNATURE in path.read_bytes()
