"""ONNX operators that are expanded into simpler ones before they are imported."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from tensorkiln.batch_norm import gain_and_offset
from tensorkiln.compiler.ir.graph import Tensor, require
from tensorkiln.tensors import Shape


class Expansion:
    """Collects the nodes that stand for one node, under names of their own."""

    def __init__(self, node: onnx.NodeProto, rank_of: Callable[[str], int]) -> None:
        self.inputs = [*node.input, *[""] * 9]
        self.attributes = attributes_of(node)
        self.rank_of, self.nodes = rank_of, list[onnx.NodeProto]()
        self._stem = node.output[0]

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        result = f"{self._stem}\0{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, inputs, [result], **attributes))
        return result

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        return self("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def real(self, first: int, axis: int = 1) -> str:
        """The input at `first`, dequantized with the scale and the zero point that follow it."""
        return self("DequantizeLinear", *self.inputs[first : first + 3], axis=axis)

    def real_bias(self, index: int) -> list[str]:
        if not self.inputs[index]:
            return []
        scale = self("Mul", self.inputs[1], self.inputs[4])
        if self.rank_of(self.inputs[index]) != 1:  # QGemm's, which broadcasts against the result
            return [self("Mul", self("Cast", self.inputs[index], to=onnx.TensorProto.FLOAT), scale)]
        return [self("DequantizeLinear", self.inputs[index], scale, axis=0)]

    def quantized(self, value: str, scale_at: int) -> str:
        settings = self.inputs[scale_at : scale_at + 2]
        return self("QuantizeLinear", value, *settings) if settings[0] else value


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def _unary(operator: str) -> Callable[[Expansion], str]:
    def write(s: Expansion) -> str:
        require(not s.attributes.pop("channels_last", 0), "channels_last is not supported")
        require(s.attributes.pop("opset", 13) >= 13, "its opset is too old")
        return s.quantized(s(operator, s.real(0), **s.attributes), 3)

    return write


def _binary(operator: str) -> Callable[[Expansion], str]:
    return lambda s: s.quantized(s(operator, s.real(0), s.real(3)), 6)


def _matmul(s: Expansion) -> str:
    """Scales go by the rows of the first factor, and by the columns of the second."""
    rows = max(s.rank_of(s.inputs[0]) - 2, 0)
    return s.quantized(s("MatMul", s.real(0, rows), s.real(3, -1)), 6)


def _conv(s: Expansion) -> str:
    return s.quantized(s("Conv", s.real(0), s.real(3, 0), *s.real_bias(8), **s.attributes), 6)


def _gemm(s: Expansion) -> str:
    weights = s.real(3, axis=0 if s.attributes.get("transB") else 1)
    alpha = s.attributes.get("alpha", 1.0)  # it scales the bias too
    return s.quantized(
        s("Gemm", s.real(0), weights, *s.real_bias(6), beta=alpha, **s.attributes), 7
    )


def _concat(s: Expansion) -> str:
    parts = [s.real(first) for first in range(2, len(s.inputs), 3) if s.inputs[first]]
    return s.quantized(s("Concat", *parts, **s.attributes), 0)


def _floats(s: Expansion) -> str:
    return s("Cast", s.inputs[0], to=onnx.TensorProto.FLOAT)


def _scaler(s: Expansion) -> str:
    centred = s("Sub", _floats(s), s.constant(s.attributes.get("offset", 0)))
    return s("Mul", centred, s.constant(s.attributes.get("scale", 1)))


def _normalized(s: Expansion, x: str, kind: bytes, axis: int) -> str:
    require(kind in (b"L1", b"L2", b"MAX"), f"there is no norm {kind.decode()}")
    axes = s.constant([axis], np.int64)
    if kind == b"L2":
        norm = s("Sqrt", s("ReduceSum", s("Mul", x, x), axes))
    else:  # MAX is the greatest value, not the greatest magnitude as in scikit-learn
        norm = s("ReduceMax", x, axes) if kind == b"MAX" else s("ReduceSum", s("Abs", x), axes)
    return s("Div", x, s("Where", s("Equal", norm, s.constant(0)), s.constant(1), norm))


def _normalizer(s: Expansion) -> str:
    return _normalized(s, _floats(s), s.attributes.get("norm", b"MAX"), -1)


def _lp_normalization(s: Expansion) -> str:
    get = s.attributes.get
    return _normalized(s, s.inputs[0], b"L%d" % get("p", 2), get("axis", -1))


def _binarizer(s: Expansion) -> str:
    above = s("Greater", s.inputs[0], s.constant(s.attributes.get("threshold", 0)))
    return s("Cast", above, to=onnx.TensorProto.FLOAT)


def _imputer(s: Expansion) -> str:
    require("imputed_value_floats" in s.attributes, "only floats are supported")
    x, missing = s.inputs[0], s.attributes.get("replaced_value_float", 0.0)
    absent = s("IsNaN", x) if np.isnan(missing) else s("Equal", x, s.constant(missing))
    return s("Where", absent, s.constant(s.attributes["imputed_value_floats"]), x)


def _linear_regressor(s: Expansion) -> str:
    require(
        s.attributes.get("post_transform", b"NONE") == b"NONE", "post_transform is not supported"
    )
    coefficients, targets = s.attributes.get("coefficients", []), s.attributes.get("targets", 1)
    fits = coefficients and targets > 0 and len(coefficients) % targets == 0
    require(fits, "its coefficients do not match its targets")
    weights = np.reshape(coefficients, (targets, -1))
    rows = s("Reshape", _floats(s), s.constant([-1, weights.shape[1]], np.int64))
    product = s("MatMul", rows, s.constant(weights.T))
    return s("Add", product, s.constant(s.attributes.get("intercepts", 0)))


EXPANSIONS: dict[str, Callable[[Expansion], str]] = {
    "Binarizer": _binarizer,
    "Imputer": _imputer,
    "LinearRegressor": _linear_regressor,
    "LpNormalization": _lp_normalization,
    "Normalizer": _normalizer,
    "Scaler": _scaler,
    "QGemm": _gemm,
    "QLinearAdd": _binary("Add"),
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QLinearMul": _binary("Mul"),
    **{
        f"QLinear{operator}": _unary(operator)
        for operator in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}


def _old_slice(s: Expansion) -> str:
    names = [name for name in ("starts", "ends", "axes") if name in s.attributes]
    return s("Slice", s.inputs[0], *(s.constant(s.attributes[name], np.int64) for name in names))


def _old_squeeze(operator: str, s: Expansion) -> str:
    return s(operator, s.inputs[0], s.constant(s.attributes["axes"], np.int64))


def _same_max_pool(image: Shape, s: Expansion) -> str:
    """With the odd one of the padding in front."""
    attributes, ones = s.attributes, [1] * len(image)
    steps = (attributes.get(name, ones) for name in ("kernel_shape", "strides", "dilations"))
    totals = [
        max((size - 1) // stride * stride + (taps - 1) * dilation + 1 - size, 0)
        for size, taps, stride, dilation in zip(image, *steps, strict=True)
    ]
    pads = [total - total // 2 for total in totals] + [total // 2 for total in totals]
    kept = {
        name: value for name, value in attributes.items() if name not in ("auto_pad", "ceil_mode")
    }
    return s("MaxPool", s.inputs[0], **kept | {"pads": pads})


def _batch_norm(s: Expansion) -> str:
    x, gain, offset, mean, variance = s.inputs[:5]
    require(s.attributes.get("spatial", 1), "statistics for each pixel are not supported")
    epsilon = s("CastLike", s.constant(s.attributes.get("epsilon", 1e-5)), variance)
    scale, shift = gain_and_offset(gain, offset, mean, variance, epsilon, s)
    shape = s.constant([-1, *[1] * (s.rank_of(x) - 2)], np.int64)
    shift = s("Reshape", shift, shape)
    return s("Add", s("Mul", x, s("Reshape", scale, shape)), shift)


def _standardized(s: Expansion, x: str, axes: Sequence[int], is_centred: bool = True) -> str:
    """The root and the division are done once for each row, which TVM would not see to."""
    along = s.constant(axes, np.int64)
    centred = s("Sub", x, s("ReduceMean", x, along)) if is_centred else x
    variance = s("ReduceMean", s("Mul", centred, centred), along)
    root = s("Sqrt", s("Add", variance, s.constant(s.attributes.get("epsilon", 1e-5))))
    return s("Mul", centred, s("Div", s.constant(1), root))


def _layer_norm(is_centred: bool, s: Expansion) -> str:
    (x, gain, offset), rank = s.inputs[:3], s.rank_of(s.inputs[0])
    axes = range(rank)[range(rank)[s.attributes.get("axis", -1)] :]
    scaled = s("Mul", _standardized(s, x, axes, is_centred), gain)
    return s("Add", scaled, offset) if offset else scaled


def _instance_norm(s: Expansion) -> str:
    (x, *by_channel), rank = s.inputs[:3], s.rank_of(s.inputs[0])
    shape = s.constant([-1, *[1] * (rank - 2)], np.int64)
    gain, offset = (s("Reshape", each, shape) for each in by_channel)
    return s("Add", s("Mul", _standardized(s, x, range(2, rank)), gain), offset)


_NORMALIZATIONS: dict[str, Callable[[Expansion], str]] = {
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": partial(_layer_norm, True),
    "RMSNormalization": partial(_layer_norm, False),
}


def _global(operator: str, s: Expansion) -> str:
    return s(operator, s.inputs[0], s.constant(range(2, s.rank_of(s.inputs[0])), np.int64))


def _mixed_power(s: Expansion) -> str:
    return s("Pow", s.inputs[0], s("CastLike", s.inputs[1], s.inputs[0]))


def expansion_of_form(
    node: onnx.NodeProto, inputs: Sequence[Tensor], opset: int
) -> Callable[[Expansion], str] | None:
    """For the forms that TVM or ONNX's evaluator does not know, or would tie to one layout."""
    if node.op_type in ("GlobalAveragePool", "GlobalMaxPool"):
        return partial(_global, "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean")
    if node.op_type == "Slice" and opset < 10:
        return _old_slice
    if node.op_type in ("Squeeze", "Unsqueeze") and "axes" in attributes_of(node):
        return partial(_old_squeeze, node.op_type)
    if node.op_type == "MaxPool" and attributes_of(node).get("auto_pad") == b"SAME_LOWER":
        return partial(_same_max_pool, inputs[0].shape[2:]) if len(node.output) == 1 else None
    if node.op_type == "BatchNormalization" and not attributes_of(node).get("training_mode"):
        return _batch_norm if len(node.output) == 1 else None
    if node.op_type in _NORMALIZATIONS and len(node.output) == 1:
        are_float = all(each is None or each.dtype == "float32" for each in inputs)
        return _NORMALIZATIONS[node.op_type] if are_float else None
    if node.op_type == "Pow":
        base, exponent = (each.dtype for each in inputs)
        return _mixed_power if "float" in base and base != exponent else None
    return None


def expand(
    node: onnx.NodeProto, write: Callable[[Expansion], Any], rank_of: Callable[[str], int]
) -> Sequence[onnx.NodeProto]:
    expansion = Expansion(node, rank_of)
    results = write(expansion)
    pairs = zip(results if isinstance(results, tuple) else [results], node.output, strict=False)
    return expansion.nodes + [onnx.helper.make_node("Identity", [a], [b]) for a, b in pairs]
