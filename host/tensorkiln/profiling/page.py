"""A profile as one HTML page that needs nothing else."""

from pathlib import Path

from tensorkiln.profiling.report import Profile
from tensorkiln.support.pages import write_page


def save(profile: Profile, path: Path) -> None:
    layers = profile.layers
    peak = max(range(len(layers)), key=lambda index: layers[index]["live_bytes"], default=None)
    write_page(path, "profile/page.html", profile=profile, layers=layers, peak=peak)
