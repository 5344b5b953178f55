"""Finds the integer kernels in a graph of DequantizeLinear, float operators and QuantizeLinear.

Every node is imported in float first. Where this then finds an integer way to a QuantizeLinear's
result, the float nodes become dead code. Where it finds none, they stay.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from tensorkiln.compiler.importers import formulas
from tensorkiln.compiler.importers.emitter import Emitter, dtype_of, shape_of
from tensorkiln.compiler.importers.graph import Expr, value_of
from tensorkiln.compiler.importers.layers import Codes
from tensorkiln.compiler.importers.onnx import integer_operators
from tensorkiln.compiler.importers.onnx.coded import Coded, Pending
from tensorkiln.compiler.importers.onnx.expansions import attributes_of
from tensorkiln.compiler.importers.onnx.folding import evaluate
from tensorkiln.compiler.importers.onnx.integer_operators import Call, Weights

_OFFSETS = {"int8": 0, "uint8": 128}
_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
MOVES = (*_RESHAPES, "Transpose")
TABULATED = frozenset(
    """Abs Clip Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Neg Relu Selu Sigmoid Softplus
    Softsign Tanh""".split()
)


@dataclass
class IntegerPath:
    emit: Emitter
    values: dict[str, Expr]  # the importer's, by name
    opset: int

    def __post_init__(self) -> None:
        self._forms: dict[str, Coded | Pending | Weights] = {}

    def follow(self, node: onnx.NodeProto) -> None:
        """Call it once the node's results are in `values`."""
        special = {"DequantizeLinear": self._dequantize, "QuantizeLinear": self._quantize}
        is_relevant = node.op_type in special or any(name in self._forms for name in node.input)
        if node.op_type == "QuantizeLinear" and value_of(self.values[node.output[0]]) is not None:
            return  # weights that the file keeps in float have been folded
        if is_relevant and (form := special.get(node.op_type, self._operator)(node)):
            self._forms[node.output[0]] = form

    def _quantization(self, node: onnx.NodeProto, codes_name: str) -> tuple[float, int] | None:
        """The one scale, and the zero point as int8 has it."""
        _, scale, zero = (value_of(self.values.get(name)) for name in [*node.input, ""][:3])
        dtype = dtype_of(self.values[codes_name])
        if len(node.input) < 3 or not node.input[2]:
            zero = np.zeros(1)
        if scale is None or zero is None or dtype not in _OFFSETS or scale.dtype != np.float32:
            return None
        is_usable = scale.size == 1 and 0 < scale.item() < math.inf
        return (scale.item(), int(zero.item()) - _OFFSETS[dtype]) if is_usable else None

    def _dequantize(self, node: onnx.NodeProto) -> Coded | Weights | None:
        name, emit = node.input[0], self.emit
        codes, scale, zero = (value_of(self.values.get(each)) for each in [*node.input, ""][:3])
        if codes is not None and scale is not None and scale.ndim <= 1:
            shape = [1] * codes.ndim
            if scale.size > 1:
                shape[attributes_of(node).get("axis", 1)] = -1
            centred = codes.astype(np.int64) - (0 if zero is None else zero.reshape(shape))
            return Weights(centred, scale.astype(np.float64).reshape(shape))
        if not (quantization := self._quantization(node, name)):
            return None
        coded = self._forms.get(name)
        if not isinstance(coded, Coded):
            coded = Coded.plain(self._shifted(self.values[name], "int8"))
        formula = formulas.dequantize(*quantization)
        self.values[node.output[0]] = emit.elementwise(
            "dequantize", formula, [coded.in_order(emit)], "float32"
        )
        return replace(coded, scale=quantization[0], zero_point=quantization[1])

    def _quantize(self, node: onnx.NodeProto) -> Coded | None:
        name, result, emit = node.input[0], node.output[0], self.emit
        quantization, source = self._quantization(node, result), self._forms.get(name)
        if not quantization or dtype_of(self.values[name]) != "float32":
            return None
        scale, zero_point = quantization
        limits = source.limits if isinstance(source, Pending) else (-math.inf, math.inf)
        codes = Codes.spanning("int8", scale, zero_point, limits)
        if isinstance(source, Pending):
            coded = source.compute(scale, codes)
        elif isinstance(source, Coded):
            coded = integer_operators.requantized(emit, source, scale, codes)
        else:
            formula = formulas.quantize(scale, codes, "nearbyint")
            coded = Coded.plain(emit.elementwise("quantize", formula, [self.values[name]], "int8"))
        self.values[result] = self._shifted(coded.in_order(emit), dtype_of(self.values[result]))
        return coded

    def _shifted(self, value: Expr, dtype: str) -> Expr:
        offset = _OFFSETS[dtype] - _OFFSETS[dtype_of(value)]
        return (
            self.emit.elementwise("offset", lambda _, x: x + offset, [value], dtype)
            if offset
            else value
        )

    def _operator(self, node: onnx.NodeProto) -> Coded | Pending | None:
        kind, emit, attributes = node.op_type, self.emit, attributes_of(node)
        source, result = self._forms.get(node.input[0]), self.values.get(node.output[0])
        others = [value_of(self.values.get(name)) for name in node.input[1:]]
        are_known = all(v is not None or not n for v, n in zip(others, node.input[1:], strict=True))
        if isinstance(source, Coded | Pending) and kind in MOVES:
            order = attributes.get("perm") or list(range(len(shape_of(result))))[::-1]

            def moved(coded: Coded) -> Coded:
                is_reshape = kind in _RESHAPES
                return (
                    coded.reshaped(emit, shape_of(result))
                    if is_reshape
                    else coded.transposed(emit, order)
                )

            return moved(source) if isinstance(source, Coded) else source.then(moved)
        if (
            isinstance(source, Pending)
            and kind in ("Clip", "Relu")
            and are_known
            and not attributes
        ):
            low, high = self._applied(node, others, np.array(source.limits, np.float32)).tolist()
            return replace(source, limits=(low, high))
        if isinstance(source, Coded) and kind in TABULATED and are_known:
            if dtype_of(result) != "float32":
                return None
            real = ((np.arange(-128, 128) - source.zero_point) * source.scale).astype(np.float32)
            return self._tabulated(source, self._applied(node, others, real))
        if kind in integer_operators.OPERATORS and len([name for name in node.output if name]) == 1:
            operands = [
                self._forms.get(name, value_of(self.values.get(name))) for name in node.input
            ]
            present = [operand for operand, name in zip(operands, node.input, strict=True) if name]
            call = Call(emit, present, attributes, shape_of(result), self.opset)
            return integer_operators.OPERATORS[kind](call)
        return None

    def _applied(self, node: onnx.NodeProto, others: list[Any], x: Any) -> Any:
        return evaluate(node, [x, *others], self.opset)[0]

    def _tabulated(self, source: Coded, real: Any) -> Pending:
        def compute(scale: float, codes: Codes) -> Coded:
            table = (np.rint(real / np.float32(scale)) + codes.zero_point).clip(
                codes.low, codes.high
            )
            formula = formulas.table(table.astype(np.int8))
            return source.like(
                self.emit, self.emit.elementwise("lookup", formula, [source.stored], "int8")
            )

        return Pending(compute)
