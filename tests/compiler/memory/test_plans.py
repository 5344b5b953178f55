"""What each way of saving RAM gives, on graphs small enough to work out by hand."""

import re

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import DoesNotFitError, InputError
from tests.support import assert_refused, kiln
from tests.support import integer_layers as layers
from tests.support.harness import assert_bit_exact, assert_close, codes, noise, run_bundle
from tests.support.networks import NETWORKS, Network
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import NONE, VALID, reference


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.tflite"


@pytest.fixture(scope="module")
def residuals(tmp_path_factory):
    return NETWORKS["inverted_residuals"]().save(tmp_path_factory.mktemp("plans") / "m.tflite")


def kinds(bundle):
    return [layer["function"].split("_")[-1] for layer in bundle.manifest["layers"]]


def test_elementwise_operators_work_in_place(tmp_path):
    graph = """(float[50,20] x, float[50,20] skip) => (float[1000] y) {
        a = Sigmoid(x) b = Add(a, skip) y = Reshape(b, shape) }"""
    bundle = assert_close(onnx_model(tmp_path / "m.onnx", graph, shape=np.int64([1000])))
    assert bundle.arena_bytes == 2 * 4000


def test_a_transposition_does_not(tmp_path):
    graph = "(float[40,40] x) => (float[40,40] y) { y = Transpose(x) }"
    assert assert_close(onnx_model(tmp_path / "m.onnx", graph)).arena_bytes > 1.9 * 6400


def test_a_convolution_trails_its_input_by_one_row(path):
    n = Network(1, 32, 32, 16)
    n.conv(n.input, 16, 3)
    assert_bit_exact(n.model.save(path))
    source, result = (
        tk.compile(path).manifest[kind][0]["offset"] for kind in ("inputs", "outputs")
    )
    assert 33 * 16 <= source - result <= 37 * 16


def test_a_long_chain_does_not_drift(path):
    n = Network(1, 8, 32, 8)
    x = n.input
    for _ in range(12):
        x = n.conv(x, 8, 3)
    assert_bit_exact(n.model.save(path))
    bundle = tk.compile(path)
    assert bundle.arena_bytes == bundle.manifest["arena_lower_bound"] < 2048 + 768


def test_pieces_are_written_straight_into_place(path):
    n = Network(1, 16, 16, 2)
    pieces = [n.conv(n.input, filters, 3, activation=NONE) for filters in (9, 22)]
    n.model.graph.tensors[pieces[1]].quantization = n.model.graph.tensors[pieces[0]].quantization
    result = n.model.tensor((1, 16, 16, 31), np.int8, n.model.scale(pieces[0]), 3)
    n.model.operator("CONCATENATION", pieces, result, "ConcatenationOptions", axis=3)
    assert_bit_exact(n.model.save(path))
    assert kinds(tk.compile(path)) == ["conv", "conv"]


@pytest.mark.parametrize("is_convolved", [False, True])
def test_padding_takes_no_tensor_of_its_own(path, is_convolved):
    n = Network(1, 14, 14, 16)
    widths = n.model.constant(np.int32([[0, 0], [1, 1], [0, 2], [0, 0]]))
    padded = n.model.operator(
        "PAD", [n.input, widths], n.model.tensor((1, 16, 16, 16), np.int8, 0.02, -5)
    )
    if is_convolved:
        n.conv(padded, 4, 3, padding=VALID)
    assert_bit_exact(n.model.save(path))
    assert kinds(bundle := tk.compile(path)) == ["conv" if is_convolved else "pad"]
    assert bundle.arena_bytes <= 16**3 + 14 * 16


def test_branches_run_one_after_the_other(tmp_path):
    graph = """(float[1,4] x) => (float[1,4] y) {
        a = MatMul(x, up) b = MatMul(x, other)
        c = MatMul(a, down) d = MatMul(b, down) y = Add(c, d) }"""
    weights = {"up": noise(4, 999), "other": noise(999, 4).T, "down": noise(999, 4) / 99}
    assert assert_close(onnx_model(tmp_path / "m.onnx", graph, **weights)).arena_bytes < 5000


def test_streams_recompute_nothing(residuals):
    fast, small = (tk.compile(residuals, "cortex-m4", optimize=goal) for goal in ("speed", "ram"))
    assert small.arena_bytes < 48 * 48 * 3 + 1024 < fast.arena_bytes / 2
    work = [[layer["multiply_adds"] for layer in b.manifest["layers"]] for b in (fast, small)]
    assert work[0] == work[1]


def test_the_manifest_says_what_the_least_ram_costs_on_slow_flash(path):
    n = Network(1, 16, 16, 3)
    stem = n.conv(n.input, 16, 3)
    block = n.add(stem, n.conv(n.conv(stem, 16, 3), 16, 3, activation=NONE))
    n.model.save(path, n.max_pool(block, (2, 2)))
    default, least = (tk.compile(path, "cortex-m4", **each) for each in ({}, {"optimize": "ram"}))
    fast, slow = (tk.profile(each, "stm32l4r5", emulate=True).cycles for each in (default, least))
    assert "default_plan" not in default.manifest
    assert least.manifest["default_plan"]["arena_bytes"] == default.arena_bytes > least.arena_bytes
    assert least.manifest["default_plan"]["time_ratio"] == pytest.approx(slow / fast, rel=0.1)
    assert slow / fast > 1.4


def test_a_limit_streams_no_more_than_it_must(residuals):
    def streamed(limit):
        bundle = tk.compile(residuals, "cortex-m4", ram_limit=limit)
        assert bundle.arena_bytes <= limit
        return sum("streamed" in layer["kernel"] for layer in bundle.manifest["layers"])

    assert 0 == streamed(30000) < streamed(16000) < streamed(8000)


def test_the_error_gives_the_least_that_fits(residuals, tmp_path):
    done = kiln(
        "compile", residuals, "--cpu", "cortex-m4", "--ram-limit", "2K", "-o", tmp_path / "b"
    )
    assert_refused(done, "does not fit in 2,048 bytes", "DEPTHWISE_CONV_2D")
    least = int(re.search(r"can take is ([\d,]+)", done.stderr)[1].replace(",", ""))
    assert tk.compile(residuals, "cortex-m4", ram_limit=least).arena_bytes == least
    assert tk.compile(residuals, "cortex-m4", optimize="ram").arena_bytes == least
    with pytest.raises(DoesNotFitError):
        tk.compile(residuals, "cortex-m4", ram_limit=least - 1)


@pytest.mark.parametrize("keywords", [{"optimize": "size"}, {"ram_limit": 0}, {"ram_limit": "9"}])
def test_wrong_goals(residuals, keywords):
    with pytest.raises(InputError, match="not"):
        tk.compile(residuals, **keywords)


def test_the_ram_of_a_board_is_the_default_limit(residuals):
    assert tk.compile(residuals, "cortex-m0plus").arena_bytes > 16384
    assert kiln("verify", residuals, "--board", "qemu-m0", "--samples", "2").returncode == 0


def test_two_readers_see_one_line_buffer_under_different_shapes(path):
    n = Network(1, 16, 4, 1)
    wide = n.conv(n.input, 24)
    views = [
        layers.reshape(n.model, wide, (1, 16, 96 // channels, channels)) for channels in (3, 8)
    ]
    n.model.save(path, n.conv(views[0], 1, 3, (1, 4)), n.conv(views[1], 1, 3))
    bundle = tk.compile(path, "cortex-m0plus", name="m", optimize="ram")
    assert all("streamed" in layer["kernel"] for layer in bundle.manifest["layers"])
    inputs = codes(bundle.inputs)
    np.testing.assert_equal(run_bundle(bundle, inputs), reference(path, inputs))
