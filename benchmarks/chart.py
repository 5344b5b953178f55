"""Draws the README's chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from cases import CORES, MLPERF_TINY, Case


def draw(speedups: Mapping[Case, float], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kiln", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
    places, width = np.arange(len(CORES)), 0.21
    for index, model in enumerate(MLPERF_TINY):
        heights = [speedups[Case(model, cpu)] for cpu in CORES]
        bars = axes.bar(places + (index - 1.5) * width, heights, 0.9 * width, label=model)
        axes.bar_label(bars, fmt="%.1f")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(places, CORES)
    axes.set_title("Times the speed of TensorFlow Lite Micro with CMSIS-NN (modelled, not silicon)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(MLPERF_TINY), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
