import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from tensorkiln.compiler import pipeline
from tensorkiln.compiler.importers.tflite.reader import read_subgraphs
from tests.support.operator_cases import I8, I16, Case
from tests.support.optional import SWEEP


@pytest.fixture(params=[I8, I16])
def both(request, tmp_path):
    return Case(tmp_path / "m.tflite", request.param, list(request.node.name.encode()))


@pytest.fixture
def int8(request, tmp_path):
    return Case(tmp_path / "m.tflite", I8, list(request.node.name.encode()))


@pytest.fixture(autouse=True)
def noted_operators(request, monkeypatch):
    """In a sweep, adds the TFLite operators of a test that passes to the operator table's."""
    found, failures, compile_model = set(), request.session.testsfailed, pipeline.compile_model

    def noting(model, *others):
        files = compile_model(model, *others)
        if model.format == "tflite":
            found.update(operators_of(model))
        return files

    if SWEEP and "refusals" not in request.node.nodeid:
        monkeypatch.setattr(pipeline, "compile_model", noting)
    yield
    if found and request.session.testsfailed == failures:
        path = Path(__file__).with_name("tflite_cases.txt")
        with FileLock(Path(tempfile.gettempdir(), "kiln-tflite-cases.lock")):
            lines = sorted(found | set(path.read_text().splitlines()))
            path.write_text("".join(f"{line}\n" for line in lines))


def type_of(tensor):
    return "complex64" if tensor.is_complex else tensor.dtype


def operators_of(model):
    operators = (op for graph in read_subgraphs(model) for op in graph.operators)
    computed = ((op, [t for t in op.inputs + op.outputs if t.data is None]) for op in operators)
    return {
        f"{op.kind} {type_of(tensors[0]) if tensors else 'resource'}" for op, tensors in computed
    }
