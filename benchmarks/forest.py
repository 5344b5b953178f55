"""Meters random forests of 100 trees beside emlearn's C for the same trees.

python benchmarks/forest.py    (needs the extra `benchmarks`)
"""

import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import emlearn
import numpy as np
import skl2onnx
from sklearn import datasets, ensemble, model_selection

import tensorkiln as tk
from tensorkiln.meter import measure
from tensorkiln.meter.rig import RIGS, Image
from tensorkiln.tensors import Array

CORES = ("cortex-m4", "cortex-m0plus")
DATA = {"wine": datasets.load_wine, "breast cancer": datasets.load_breast_cancer}
# emlearn's method and the type of its features. Its tables exist only for int16.
RIVALS = (("inline", "float"), ("inline", "int16_t"), ("loadable", "int16_t"))
SAMPLES = 3  # that are metered; all of the held-out ones are compared

_HEADER = """\
typedef union {{ unsigned char bytes[{size}]; long long aligned; }} m_arena_t;
void m_init(m_arena_t *arena);
int m_run(m_arena_t *arena);
"""
_SOURCE = """\
#include "m.h"
#include "rival.h"
void m_init(m_arena_t *arena) {{ (void)arena; }}
int m_run(m_arena_t *arena) {{
    *(long long *)arena->bytes = {call}((const void *)(arena->bytes + 8), {features});
    return 0;
}}
"""


def rival_bundle(forest: Any, method: str, ctype: str, like: tk.Bundle, folder: Path) -> tk.Bundle:
    """It gives only the label. Ours gives the probabilities too."""
    folder.mkdir()
    os.environ["CPATH"] = emlearn.includedir  # the C compiler needs emlearn's headers
    emlearn.convert(forest, method=method, dtype=ctype).save(
        name="rival", file=str(folder / "rival.h")
    )
    features, dtype = forest.n_features_in_, np.dtype("float32" if ctype == "float" else "int16")
    size = features * dtype.itemsize
    (folder / "m.h").write_text(_HEADER.format(size=8 + size))
    (folder / "m.c").write_text(_SOURCE.format(call="rival_predict", features=features))
    given = like.manifest["inputs"][0] | {"dtype": dtype.name, "offset": 8, "bytes": size}
    manifest = like.manifest | {
        "inputs": [given],
        "outputs": [like.manifest["outputs"][0] | {"offset": 0}],
        "sources": ["m.c"],
        "arena_bytes": 8 + size,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return tk.Bundle.open(folder)


def figures(bundle: tk.Bundle, samples: Array, expected: Array) -> str:
    rows = samples[:, None].astype(bundle.inputs[0].dtype)
    runs = [measure(bundle, inputs=[rows[i : i + 1]]) for i in range(SAMPLES)]
    with tempfile.TemporaryDirectory() as scratch:
        image = Image(Path(scratch), bundle, RIGS[bundle.manifest["cpu"]], len(rows))
        same = np.count_nonzero(image.run([rows])[0][0].ravel() == expected)
    cycles = round(statistics.mean(run.cycles for run in runs))
    return f"{cycles:,} | {runs[0].flash:,} | {same} of {len(rows)}"


def table_rows(name: str, folder: Path) -> Iterator[str]:
    features, labels = DATA[name](return_X_y=True)
    # As whole numbers that span int16, so that emlearn's integer forms see the same data.
    features = np.rint(features * (30_000 / np.maximum(features.max(axis=0), 1e-9))).astype(
        np.float32
    )
    known, unseen, truth, _ = model_selection.train_test_split(features, labels, random_state=0)
    forest = ensemble.RandomForestClassifier(100, random_state=0).fit(known, truth)
    path = folder / f"{name}.onnx"
    path.write_bytes(skl2onnx.to_onnx(forest, known[:1]).SerializeToString())
    expected = forest.predict(unseen)
    for core in CORES:
        bundles = {"Tensorkiln": (ours := tk.compile(path, core, name="m"))}
        for method, ctype in RIVALS:
            place = folder / f"{name}-{core}-{method}-{ctype}"
            bundles[f"emlearn, {method} {ctype}"] = rival_bundle(forest, method, ctype, ours, place)
        for title, bundle in bundles.items():
            yield f"| {name} | {core} | {title} | {figures(bundle, unseen, expected)} |"


def main() -> None:
    print("| Data | Core | Code | Cycles | Flash bytes | Labels as scikit-learn's |")
    print("|---|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in DATA:
            for row in table_rows(name, Path(scratch)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
