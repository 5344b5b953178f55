"""Prints how the compiler's time and memory grow with a model's layers and with its weights."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from cases import Case

from tests.support.networks import Network


def mobilenet(depth: int, width: float) -> Any:
    """The shape of vww_int8, with `depth` times its layers and `width` times its channels."""
    n = Network(1, 96, 96, 3)
    x = n.conv(n.input, round(8 * width), 3, 2)
    blocks = [(16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), *[(128, 1)] * 5]
    for filters, stride in [*blocks, (256, 2), (256, 1)]:
        for copy in range(depth):  # no two layers are alike, so none shares another's work
            x = n.depthwise(x, stride=1 if copy else stride)
            x = n.conv(x, round(filters * width) + copy)
    n.classify(x, 2)
    return n.model


def compiled(model: Path, goal: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "tensorkiln", "compile", str(model), "--cpu", "cortex-m4"]
        start = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--optimize", goal, "-o", f"{scratch}/bundle"],
            env=os.environ | {"TENSORKILN_CACHE": f"{scratch}/cache"},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{model} does not compile")
        return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss // 1024} MB"


def main() -> None:
    print("| Model | File | By default | With `--optimize ram` |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        real = Case("vww_int8", "cortex-m4")
        models = {"`vww_int8`": real.path()} if real.is_available else {}
        for title, depth, width in [
            ("Its shape, with no dead channels", 1, 1),
            ("3 times the layers", 3, 1),
            ("10 times the layers", 10, 1),
            ("3 times the weights", 1, 3**0.5),
            ("10 times the weights", 1, 10.5**0.5),
        ]:
            models[title] = mobilenet(depth, width).save(Path(scratch, f"m{len(models)}.tflite"))
        for title, path in models.items():
            figures = " | ".join(compiled(path, goal) for goal in ("speed", "ram"))
            print(f"| {title} | {path.stat().st_size / 1e6:.1f} MB | {figures} |", flush=True)


if __name__ == "__main__":
    main()
