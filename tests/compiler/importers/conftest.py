import pytest

from tests.support.operator_cases import I8, I16, Case


@pytest.fixture(params=[I8, I16])
def both(request, tmp_path):
    return Case(tmp_path / "m.tflite", request.param, list(request.node.name.encode()))


@pytest.fixture
def int8(request, tmp_path):
    return Case(tmp_path / "m.tflite", I8, list(request.node.name.encode()))
