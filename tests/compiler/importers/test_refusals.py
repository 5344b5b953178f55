import os
import re
import resource

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tests.support import DIGITS, assert_refused, kiln, shared
from tests.support.onnx_models import onnx_model
from tests.support.optional import with_sweep
from tests.support.tflite_models import TfliteModel

SWEEP = int(os.environ.get("KILN_SWEEP", 0))
LEAKS = re.compile(r"Traceback|Check failed|object has no|NoneType|InternalError|out of bounds")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "is empty"),
        (b"hello, world", "not a TFLite or ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"\x08\xff\xff\xff", "not a valid ONNX model"),
        (b"\x08\x07", "not a valid ONNX model"),
        (b"\xff\xff\x00\x00TFL3", "truncated or corrupt"),
    ],
)
def test_files_that_are_not_models(tmp_path, content, phrase):
    (tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(ModelError, match=phrase):
        tk.compile(tmp_path / "m.tflite")


@pytest.mark.parametrize(
    ("name", "trials"),
    with_sweep(
        [(None, 300 + 5 * SWEEP)], [("converted/unet_int8", 100), ("public/trained_lstm_int8", 100)]
    ),
)
def test_a_damaged_tflite_file_is_compiled_or_refused(tmp_path, name, trials):
    path = shared(f"models/{name}.tflite") if name else DIGITS
    data, random, refusals = path.read_bytes(), np.random.default_rng(0), []
    for trial in range(trials):
        damaged = bytearray(data[: random.integers(8, len(data))] if trial < 30 else data)
        for place in random.integers(8, len(damaged), 3):
            damaged[place] = random.integers(256)
        (tmp_path / "m.tflite").write_bytes(damaged)
        try:
            tk.compile(tmp_path / "m.tflite")
        except ModelError as error:
            refusals.append(str(error))
    assert 30 < len(refusals) < trials
    assert not list(filter(LEAKS.search, refusals))


def test_a_damaged_onnx_file_is_compiled_or_refused(tmp_path):
    graph = """(float[1,2,6,6] x) => (float[1,N] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) c = Conv<pads=[1,1,1,1]>(d, w)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) r = Reshape(p, shape)
        t = Slice(r, one, four, one) u = Concat<axis=1>(t, r) y = Softmax<axis=1>(u) }"""
    named = {"s": np.float32(0.1), "z": np.int8(3), "w": np.ones((1, 2, 3, 3), np.float32)}
    named |= {"shape": np.int64([1, -1]), "one": np.int64([1]), "four": np.int64([4])}
    data, random = (
        onnx_model(tmp_path / "m.onnx", graph, **named).read_bytes(),
        np.random.default_rng(0),
    )
    refusals, trials = [], 100 + 10 * SWEEP
    for _ in range(trials):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] ^= 1 << random.integers(8)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            tk.compile(tmp_path / "m.onnx")
        except (ModelError, InputError) as error:
            refusals.append(str(error))
    assert 30 < len(refusals) < trials
    assert not list(filter(LEAKS.search, refusals))


@pytest.mark.parametrize(
    ("shape", "nodes", "phrase"),
    [
        ([1, 2, 6], "y = MaxPool<kernel_shape=[64]>(x)", "window is larger than the input"),
        ([0, 2], "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", "empty tensors"),
        ([1, 2], "y = Reshape(x)", "Input 1 is missing"),
    ],
)
def test_onnx_graphs_that_make_no_sense(tmp_path, shape, nodes, phrase):
    path = onnx_model(
        tmp_path / "m.onnx", f"(float{shape} x) => (y) {{ {nodes} }}", s=np.float32(1)
    )
    with pytest.raises(ModelError, match=phrase):
        tk.compile(path)


@pytest.mark.parametrize("name", [b"axis", b"Softmax", b"scores"])
def test_a_name_that_is_not_text(tmp_path, name):
    graph = "(float[1,4] x) => (float[1,4] scores) { scores = Softmax<axis=1>(x) }"
    path = onnx_model(tmp_path / "m.onnx", graph)
    path.write_bytes(path.read_bytes().replace(name, b"\xf2" + name[1:]))
    with pytest.raises(ModelError, match="is not UTF-8"):
        tk.compile(path)


def test_every_unsupported_tflite_operator_is_listed(tmp_path):
    model = TfliteModel()
    value = model.input((1, 4), np.float32)
    for kind, name in [("MyOp", "first"), ("RELU", "fine"), ("RANDOM_UNIFORM", "last")]:
        value = model.operator(kind, [value], model.tensor((1, 4), np.float32, name=name))
    with pytest.raises(UnsupportedError) as refusal:
        tk.compile(model.save(tmp_path / "m.tflite"))
    assert "#0 MyOp 'first'" in str(refusal.value)
    assert "#2 RANDOM_UNIFORM 'last'" in str(refusal.value)
    assert "'fine'" not in str(refusal.value)


def test_every_unsupported_onnx_operator_is_listed(tmp_path):
    graph = "(float[2,2] x) => (float y) { a = custom.Mine(x) fine = Relu(a) y = Det(fine) }"
    with pytest.raises(UnsupportedError) as refusal:
        tk.compile(onnx_model(tmp_path / "m.onnx", graph))
    assert "#0 Mine 'a'" in str(refusal.value)
    assert "#2 Det 'y'" in str(refusal.value)
    assert "'fine'" not in str(refusal.value)


def test_real_custom_operators_are_named():
    with pytest.raises(UnsupportedError, match="ethos-u"):
        tk.compile(shared("models/refused/person_detect_vela.tflite"))


def test_open_axes(tmp_path):
    path = onnx_model(tmp_path / "m.onnx", "(float[N,T,2] x) => (float[N,T,2] y) { y = Relu(x) }")
    with pytest.raises(InputError, match="--shape x=N,N,2"):
        tk.compile(path)
    with pytest.raises(InputError, match="but it is"):
        tk.compile(path, shapes={"x": (1, 5, 3)})
    assert tk.compile(path, shapes={"x": (2, 5, 2)}).outputs[0].shape == (2, 5, 2)
    path = onnx_model(tmp_path / "m.onnx", "(float[N,2] x) => (float[N,2] y) { y = Relu(x) }")
    assert tk.compile(path).inputs[0].shape == (1, 2)


def test_external_weights_are_part_of_a_models_identity(tmp_path):
    graph = "(float[2] x) => (float[2] y) { y = Add(x, w) }"
    model = onnx.load(onnx_model(tmp_path / "m.onnx", graph, w=np.zeros(2, np.float32)))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    assert tk.load(tmp_path / "m.onnx")([1, 2]).tolist() == [1, 2]
    np.array([10, 20], np.float32).tofile(tmp_path / "w")
    assert tk.load(tmp_path / "m.onnx")([1, 2]).tolist() == [11, 22]


def test_external_data_outside_the_models_folder_is_not_read(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "secret").write_bytes(bytes(8))
    graph = "(float[2] x) => (float[2] y) { y = Add(x, w) }"
    model = onnx.load(onnx_model(tmp_path / "m.onnx", graph, w=np.zeros(2, np.float32)))
    for location in ("../secret", str(tmp_path / "secret")):
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
        (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ModelError, match="not a valid ONNX model"):
            tk.compile(tmp_path / "inner/m.onnx")


def test_models_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    model = TfliteModel()
    model.operator("RELU", [model.input((2**15, 2**15), "f4")], model.tensor((2**15, 2**15), "f4"))
    with (tmp_path / "long").open("wb") as file:
        file.truncate(3 * 2**30)
    graph = "(float[1] x) => (float[N,M] y) { c = ConstantOfShape(s) y = Add(c, x) }"
    models = {
        model.save(tmp_path / "wide"): "has the shape",
        tmp_path / "long": "larger than the limit",
        onnx_model(
            tmp_path / "bomb", graph, s=np.array([2**20, 2**20])
        ): "folding constants takes over",
    }

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))

    for path, phrase in models.items():
        assert_refused(kiln("inspect", path, preexec_fn=cap), phrase)
