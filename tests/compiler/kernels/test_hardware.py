"""Each field of the hardware changes the kernels that are chosen, and never their results."""

import pytest

import tensorkiln as tk
from tensorkiln.errors import InputError
from tensorkiln.meter import measure
from tests.support import ROOT, assert_refused, kiln
from tests.support.harness import codes, noise, run_bundle
from tests.support.networks import Network
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import reference


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    n = Network(1, 6, 6, 144)
    n.conv(n.input, 64, 2)
    return n.model.save(tmp_path_factory.mktemp("hardware") / "m.tflite")


def kernel(bundle):
    return bundle.manifest["layers"][0]["kernel"]


@pytest.mark.parametrize(
    ("cpu", "hardware", "phrase"),
    [
        ("cortex-m4", {}, "SMLAD, 3 pixel(s) by 2 filter(s)"),
        ("cortex-m4", {"registers": 11}, "SMLAD, 2 pixel(s)"),
        ("cortex-m4", {"registers": 3}, "portable, 1 pixel(s) by 1 filter(s)"),
        ("cortex-m4", {"simd_bytes": 0}, "two products a multiply"),
        ("cortex-m55", {"simd_bytes": 4}, "SMLAD"),
        ("cortex-m4", {"flash_bytes": 60000}, "0.5 times the unrolling"),
        ("cortex-m4", {"flash_wait_states": 30}, "weights in RAM"),
        ("cortex-m0plus", {}, "passes"),
        ("cortex-m4", {"ram_bytes": 7000}, "1 pixel(s)"),
    ],
)
def test_the_default_schedule(model, cpu, hardware, phrase):
    bundle = tk.compile(model, cpu, hardware=hardware)
    assert phrase in kernel(bundle)
    inputs = codes(bundle.inputs)
    assert (run_bundle(bundle, inputs)[0] == reference(model, inputs)[0]).all()


def test_a_smaller_cache_gets_shorter_loops(model):
    small = tk.compile(model, "cortex-m4", hardware={"cache_bytes": 400})
    chip = tk.Hardware(**small.manifest["hardware"])
    assert (
        measure(small).cycles < 0.8 * measure(tk.compile(model, "cortex-m4"), hardware=chip).cycles
    )


def test_without_an_fpu(tmp_path):
    graph = "(float[8,16] x) => (float[8,16] y) { y = MatMul(x, w) }"
    model = onnx_model(tmp_path / "m.onnx", graph, w=noise(16, 16))
    assert "VMUL" in kernel(tk.compile(model, "cortex-m4"))
    assert "VMLA" in kernel(tk.compile(model, "cortex-m7"))
    plain = tk.Hardware(13, 4, False, 4, 0, 0, None, None)
    assert "portable" in kernel(tk.compile(model, "cortex-m4", hardware=plain))


def test_the_board_file_and_the_command_line(model, tmp_path):
    board = tmp_path / "mine.toml"
    board.write_text(
        (ROOT / "boards/qemu-m4.toml").read_text() + "[hardware]\nregisters = 11\nfpu = false\n"
    )
    kiln(
        "build",
        model,
        "--board",
        board,
        "--hardware",
        "fpu=true,cache_bytes=1K",
        "-o",
        tmp_path / "p",
    )
    assert tk.Bundle.open(tmp_path / "p/model").manifest["hardware"] == vars(
        tk.Hardware(11, 4, True, 4, 1024, 0, 2**22, 2**22)
    )
    assert_refused(
        kiln("build", model, "--board", board, "--hardware", "ram=1", "-o", "p"), "no 'ram'"
    )
    with pytest.raises(InputError, match="registers must be a whole number from 1"):
        tk.compile(model, hardware={"registers": 0})
