"""What a kill, a power cut or a slip in an editor leaves behind is never trusted."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import InputError, OutputError
from tensorkiln.hil.baseline import Baseline
from tests.support import DIGITS
from tests.support.onnx_models import onnx_model

X = np.ones((1, 2), "f4")
INTERRUPTED_SAVE = """
import os, sys
from tensorkiln.bundle import Bundle

source, target, how, moves = sys.argv[1:]
real, left = os.replace, iter(range(int(moves)))

def replace(*arguments):
    if next(left, None) is None:
        os.kill(os.getpid(), int(how))
    real(*arguments)

os.replace = replace
Bundle.open(source).save(target)
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of one name, whose answers to X are 2 and -6."""
    graphs = {1: "y = MatMul(x, w)", 3: "t = MatMul(x, w) y = Neg(t)"}
    return [
        onnx_model(
            tmp_path_factory.mktemp("model") / "m.onnx",
            f"(float[1,2] x) => (float[1,1] y) {{ {graph} }}",
            w=np.full((2, 1), weight, "f4"),
        )
        for weight, graph in graphs.items()
    ]


@pytest.mark.parametrize(("how", "moves"), [(9, 1), (9, 2), (9, 3), (2, 1)])
@pytest.mark.parametrize("then", [0, 1])
def test_a_half_replaced_bundle_is_refused_and_then_mended(models, tmp_path, how, moves, then):
    tk.compile(models[0], output=tmp_path)
    names, new = set(tmp_path.iterdir()), tk.compile(models[1]).path
    program = f"import signal; signal.signal(2, signal.default_int_handler)\n{INTERRUPTED_SAVE}"
    command = [sys.executable, "-c", program, new, tmp_path, str(how), str(moves)]
    assert subprocess.run(command, capture_output=True).returncode == -how
    with pytest.raises(InputError, match="mix of old and new files"):
        tk.load(tmp_path)
    tk.compile(models[then], output=tmp_path)
    assert tk.load(tmp_path)(X) == [2, -6][then]
    assert set(tmp_path.iterdir()) == names


def test_an_emptied_file_of_a_bundle_is_refused_and_then_mended(models, tmp_path):
    tk.compile(models[0], output=tmp_path).sources[1].write_bytes(b"")
    with pytest.raises(InputError, match=r"m_params\.c is empty"):
        tk.load(tmp_path)
    assert tk.load(tk.compile(models[0], output=tmp_path).path)(X) == 2


def test_an_edited_bundle_runs_with_a_warning_and_is_kept(models, tmp_path):
    source = tk.compile(models[0], output=tmp_path).sources[0]
    source.write_text(source.read_text() + "/* mine */\n")
    with pytest.warns(UserWarning, match=r"edited after compiling: m\.c"):
        assert tk.load(tmp_path)(X) == 2
    with pytest.raises(OutputError, match="edited since"):
        tk.compile(models[1], output=tmp_path)


@pytest.mark.parametrize(
    "pattern", ["*/*/m_params.c", "*/*/*.json", "*/*/firmware.elf", "*/*.done"]
)
def test_an_emptied_file_in_the_cache_is_made_again(models, tmp_path, monkeypatch, pattern):
    project = tk.build(models[0], "host")
    for entry in (project.path, tk.compile(models[0]).path):
        copy = shutil.copytree(entry, tmp_path / entry.parent.name / entry.name)
        shutil.copy(entry.with_suffix(".done"), copy.parent)
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))
    damaged = list(tmp_path.glob(pattern))
    assert damaged
    for path in damaged:
        path.write_bytes(b"")
    with tk.deploy(models[0], "host") as device:
        assert device.run(X) == 2
    assert all(path.stat().st_size for path in damaged)


@pytest.mark.parametrize("read", [Baseline.read, lambda path: tk.compile(DIGITS, tuning=path)])
def test_a_json_syntax_error_gives_its_line(tmp_path, read):
    (tmp_path / "f.json").write_text('{\n "format": 1,\n "boards": {}\n "cpu": "generic"\n}')
    with pytest.raises(InputError, match="line 4, column 2: Expecting ','"):
        read(tmp_path / "f.json")
