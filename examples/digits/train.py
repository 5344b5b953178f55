"""Trains a small network on scikit-learn's digits, and writes it as TFLite, in int8 and in float.

    pip install scikit-learn ai-edge-litert && python examples/digits/train.py

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and
C. Kaynak. The file is put together by hand, so that no TensorFlow is needed.
"""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
Op, Type, Options = schema.BuiltinOperator, schema.TensorType, schema.BuiltinOptions

graph = schema.SubGraphT(tensors=[], operators=[])
model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[graph], buffers=[schema.BufferT()])


def tensor(name, shape, scale, zero_point=0, data=None):
    scales = np.atleast_1d(scale).astype(np.float32)
    quantization = schema.QuantizationParametersT(
        scale=scales, zeroPoint=[zero_point] * len(scales)
    )
    kind = Type.INT32 if data is not None and data.dtype == np.int32 else Type.INT8
    graph.tensors.append(schema.TensorT(list(shape), kind, 0, name, quantization))
    if data is not None:
        graph.tensors[-1].buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))
    return len(graph.tensors) - 1


def operator(code, inputs, output, options_type, options):
    graph.operators.append(
        schema.OperatorT(len(model.operatorCodes), inputs, [output], options_type, options)
    )
    model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
    return output


def dense(name, source, weights, bias, seen, activation):
    """`seen` are the layer's outputs on the training set, whose range the codes must cover."""
    scales = np.abs(weights).max(axis=0) / 127
    bias_scales = scales * graph.tensors[source].quantization.scale[0]
    codes = (
        np.rint(weights / scales).astype(np.int8).T,
        np.rint(bias / bias_scales).astype(np.int32),
    )
    inputs = [
        source,
        tensor(f"{name}/weights", codes[0].shape, scales, data=codes[0]),
        tensor(f"{name}/bias", codes[1].shape, bias_scales, data=codes[1]),
    ]
    scale = np.ptp(seen) / 255
    output = tensor(name, (1, len(bias)), scale, round(-128 - seen.min() / scale))
    options = schema.FullyConnectedOptionsT(activation)
    return operator(Op.FULLY_CONNECTED, inputs, output, Options.FullyConnectedOptions, options)


def save(name):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (HERE / name).write_bytes(builder.Output())


def make_float(parameters):
    """The same graph with no quantization, and with these values for its constants."""
    for each in graph.tensors:
        each.type, each.quantization = Type.FLOAT32, None
    for buffer, values in zip(model.buffers[1:], parameters, strict=True):
        buffer.data = np.frombuffer(values.astype(np.float32).tobytes(), np.uint8)


def main():
    pixels, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(pixels / 16, labels, test_size=200, random_state=0)
    network = MLPClassifier((32,), alpha=0.01, max_iter=2000, random_state=0).fit(x, y)
    (w1, w2), (b1, b2) = network.coefs_, network.intercepts_
    hidden = np.maximum(x @ w1 + b1, 0)

    image = tensor("image", (1, 8, 8, 1), 1 / 255, -128)
    value = dense("hidden", image, w1, b1, hidden, schema.ActivationFunctionType.RELU)
    value = dense("logits", value, w2, b2, hidden @ w2 + b2, schema.ActivationFunctionType.NONE)
    scores = tensor("scores", (1, 10), 1 / 256, -128)
    operator(Op.SOFTMAX, [value], scores, Options.SoftmaxOptions, schema.SoftmaxOptionsT(1.0))
    graph.inputs, graph.outputs = [image], [scores]

    save("digits.tflite")
    make_float([w1.T, b1, w2.T, b2])
    save("digits_float.tflite")
    calibration = x[:200].reshape(-1, 8, 8, 1).astype(np.float32)
    np.savez_compressed(HERE / "calibration.npz", images=calibration, labels=y[:200])
    images = test_x.reshape(-1, 8, 8, 1).astype(np.float32)
    np.save(HERE / "seven.npy", images[test_y == 7][:1])
    seven = images[test_y == 7][0, ..., 0]
    Image.fromarray(np.rint(255 * seven).astype(np.uint8)).save(HERE / "seven.png")
    np.savez_compressed(HERE / "held_out.npz", images=images, labels=test_y)
    print(f"float accuracy on the held-out images: {network.score(test_x, test_y):.1%}")


if __name__ == "__main__":
    main()
