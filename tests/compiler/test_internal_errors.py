"""A fault in the compiler is reported as one, and never as something wrong with the model."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.compiler import passes
from tensorkiln.compiler.importers.onnx import converters
from tensorkiln.compiler.importers.tflite import importer
from tensorkiln.compiler.ir import operators
from tensorkiln.compiler.kernels.topi import lowering as topi
from tensorkiln.compiler.passes import lowering
from tensorkiln.compiler.tvm_adapter import definitions, ops
from tensorkiln.errors import InternalError, UnsupportedError
from tests.support import DIGITS
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import TfliteModel


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))


def faulty(*arguments):
    return arguments.misspelled


def assert_internal(path, phrase="AttributeError"):
    with pytest.raises(InternalError, match=phrase) as raised:
        tk.compile(path)
    assert "Export the model" not in str(raised.value)
    assert raised.value.__cause__.__traceback__


@pytest.mark.parametrize(
    ("table", "key"),
    [(importer.ANY_TYPE, "FULLY_CONNECTED"), (lowering.INTEGER_RULES, operators.Dense)],
)
def test_a_fault_in_a_tflite_converter_or_a_rule(monkeypatch, table, key):
    monkeypatch.setitem(table, key, faulty)
    assert_internal(DIGITS)


def test_a_fault_in_an_onnx_converter(tmp_path, monkeypatch):
    monkeypatch.setitem(converters.CONVERTERS, "PRelu", faulty)
    assert_internal(onnx_model(tmp_path / "m.onnx", "(float[2] x) => (y) { y = PRelu(x, x) }"))


@pytest.mark.parametrize(
    ("module", "name"), [(ops, "bound"), (definitions, "_number"), (topi, "read_compactly")]
)
def test_a_fault_between_calls_of_tvm(tmp_path, monkeypatch, module, name):
    monkeypatch.setattr(module, name, faulty)
    graph = "(float[4] x) => (y) { r = Relu(x) q, y, z = DynamicQuantizeLinear(r) }"
    assert_internal(onnx_model(tmp_path / "m.onnx", graph))


def test_a_fault_in_code_that_tvm_calls_back(tmp_path, monkeypatch):
    monkeypatch.setattr(definitions, "_slice", faulty)
    graph = "(float[4] x) => (y) { s = Slice(x, a, b) y = Sin(s) }"
    assert_internal(onnx_model(tmp_path / "m.onnx", graph, a=np.int64([1]), b=np.int64([3])))


def test_a_pass_that_breaks_the_graph_is_named(monkeypatch):
    def reverse(graph):
        return replace(graph, nodes=graph.nodes[::-1])

    monkeypatch.setattr(passes, "fold_padding", reverse)
    with pytest.raises(InternalError, match="reads what no earlier node computes") as raised:
        tk.compile(DIGITS)
    assert raised.value.__cause__.__notes__ == ["after the pass reverse"]


def test_the_command_line_prints_a_traceback(tmp_path):
    program = """if True:
        from tensorkiln import cli
        from tensorkiln.compiler import passes
        passes.fold_padding = lambda graph: graph.misspelled
        raise SystemExit(cli.main())"""
    command = [
        sys.executable,
        "-c",
        program,
        "compile",
        DIGITS,
        "--cpu",
        "generic",
        "-o",
        tmp_path / "out",
        "--json",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 3
    assert "Traceback" in result.stderr
    assert "kiln: internal error: AttributeError" in result.stderr
    assert json.loads(result.stdout)["kind"] == "InternalError"


@pytest.mark.parametrize(
    ("kind", "shapes", "phrase"),
    [
        ("ADD", [(2,)], "not valid on"),
        ("BATCH_MATMUL", [(2,), (2,)], "not valid on"),
        ("ADD", [(2,), (3,)], "do not broadcast"),
        ("MAXIMUM", [(2,), (3,)], "inputs or settings are invalid"),
    ],
)
def test_an_invalid_tflite_operator_is_the_models_fault(tmp_path, kind, shapes, phrase):
    model = TfliteModel()
    model.operator(kind, [model.input(each, "f4") for each in shapes], model.tensor((2,), "f4"))
    with pytest.raises(UnsupportedError, match=phrase):
        tk.compile(model.save(tmp_path / "m.tflite"))
