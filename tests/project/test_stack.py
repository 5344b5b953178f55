"""The bound from the call graph, against what the stack's paint shows after a run."""

import pytest

import tensorkiln as tk
from tensorkiln.meter.rig import RIGS, Image
from tensorkiln.project.stack import CallGraph
from tensorkiln.samples import seeded_inputs
from tests.support.harness import FAMILIES, noise
from tests.support.networks import NETWORKS
from tests.support.onnx_models import onnx_model
from tests.support.optional import with_sweep

# Large arguments take the library's deepest paths.
LIBRARY = """(float[4,8] x) => (float[4,8] y) {
    a = MatMul(x, w) b = Sin(a) c = Erf(b) d = Pow(c, x) e = Tanh(d) y = Softmax(e) }"""


@pytest.fixture(scope="module", params=["assembly", "library"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    if request.param == "library":
        return onnx_model(folder / "m.onnx", LIBRARY, w=noise(8, 8) * 1e20)
    return NETWORKS["odd_channels"]().save(folder / "m.tflite")


@pytest.mark.parametrize("cpu", FAMILIES[1:])
def test_the_bound_on_a_model(tmp_path, model, cpu):
    bundle, rig = tk.compile(model, cpu), RIGS[cpu]
    image = Image(tmp_path, bundle, rig, 2, ["-O2", "-fstack-usage"])
    _, used = image.run(seeded_inputs(bundle.inputs, 2))
    graph = CallGraph(image.elf, f"{rig.toolchain}objdump", tmp_path.glob("*.su"))
    assert used <= graph.depth(f"{bundle.name}_run") <= 1.5 * used + 64


@pytest.mark.parametrize("board", with_sweep(["qemu-m0", "qemu-m55"], ["qemu-m4", "qemu-rv32"]))
def test_the_firmware_stays_within_what_it_reserves(model, board):
    project = tk.build(model, board)
    with tk.deploy(project) as device:
        device.run(*seeded_inputs(device.inputs, 2))
        device.benchmark(20)  # long enough for heartbeats to interrupt it
        used, size = device.stack_usage()
    assert used < size == project.usage.stack
    assert f"the model takes at most {project.usage.model_stack:,}" in str(project.usage)
