"""Draws the README's chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from cases import CHIPS, MLPERF_TINY, Case


def draw(cycles: Mapping[Case, int], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kiln", "font.size": 9})
    figure, panels = plt.subplots(len(CHIPS), figsize=(8, 5.4), sharex=True, layout="constrained")
    places, width = np.arange(len(MLPERF_TINY)), 0.27
    for axes, (chip, core) in zip(panels, CHIPS.items(), strict=True):
        cases = [Case(model, chip) for model in MLPERF_TINY]
        records = [case.record or 0 for case in cases]
        engines = {
            "TensorFlow Lite Micro with CMSIS-NN (modelled)": [
                c.peer["cycles"] for c in cases if c.peer
            ],
            "The record (silicon)": records,
            "Tensorkiln (modelled)": [cycles[case] for case in cases],
        }
        for index, (label, counts) in enumerate(engines.items()):
            speeds = np.divide(records, counts)
            bars = axes.bar(places + (index - 1) * width, speeds, 0.9 * width, label=label)
            axes.bar_label(bars, fmt="%.2f")
        axes.set_ylabel(f"{chip.upper()}\n{core.replace('cortex-m', 'Cortex-M')}")
        axes.set_yticks([])
        axes.margins(y=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xticks(places, MLPERF_TINY)
    figure.suptitle("Times the speed of MLPerf Tiny's record")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})
