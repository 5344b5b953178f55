"""Draws the README's chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from cases import CHIP, MLPERF_TINY, RECORD, Case


def draw(cycles: Mapping[Case, int], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kiln", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
    cases = [Case(model, CHIP) for model in MLPERF_TINY]
    peer = [case.peer["cycles"] for case in cases if case.peer]
    engines: dict[str, Sequence[float]] = {
        "TensorFlow Lite Micro with CMSIS-NN (modelled)": peer,
        "The record (silicon)": list(RECORD.values()),
        "Tensorkiln (modelled)": [cycles[case] for case in cases],
    }
    places, width = np.arange(len(cases)), 0.27
    for index, (label, counts) in enumerate(engines.items()):
        speeds = np.divide(list(RECORD.values()), counts)
        bars = axes.bar(places + (index - 1) * width, speeds, 0.9 * width, label=label)
        axes.bar_label(bars, fmt="%.2f")
    axes.set_xticks(places, MLPERF_TINY)
    axes.set_title("Times the speed of MLPerf Tiny's record, on an STM32L4R5 at 120 MHz")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(engines), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
