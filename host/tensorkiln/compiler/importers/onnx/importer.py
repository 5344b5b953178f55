"""Walks an ONNX graph, with every shape fixed and every node accounted for."""

import contextlib
import io
import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tensorkiln.compiler.importers import scans
from tensorkiln.compiler.importers.emitter import Emitter, dtype_of, reason_for, require, shape_of
from tensorkiln.compiler.importers.graph import Expr, Graph, Node, constant, static_type, value_of
from tensorkiln.compiler.importers.onnx import limits
from tensorkiln.compiler.importers.onnx.expansions import (
    EXPANSIONS,
    attributes_of,
    expand,
    respelling,
)
from tensorkiln.compiler.importers.onnx.folding import folded
from tensorkiln.compiler.importers.onnx.quantized import IntegerPath
from tensorkiln.compiler.importers.onnx.recurrent import CELLS, convert_recurrent
from tensorkiln.compiler.importers.onnx.resizing import RESIZES, resized
from tensorkiln.errors import InputError, ModelError, UnsupportedError, summary
from tensorkiln.model_file import MAX_NESTING, MAX_NODES, ModelFile
from tensorkiln.tensors import Shape, TensorSpec

OUR_OWN = frozenset([*EXPANSIONS, *CELLS, "If"])
_EXPANSION_OPSET = 18  # in which expansions are written


def import_onnx(file: ModelFile, shapes: Mapping[str, Shape]) -> Graph:
    model = file.load_onnx()
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if not model.graph.output:
        raise ModelError(f"{file.path} is not a valid ONNX model: it has no outputs")
    if len(model.graph.node) > MAX_NODES:
        raise ModelError(f"{file.path} has over {MAX_NODES:,} nodes")
    inputs = _inputs(model.graph, shapes)
    # TVM's importer prints and warns about what we report ourselves.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        importer = _Importer(
            max(versions, default=_EXPANSION_OPSET), _inferred_types(model, inputs)
        )
        return importer.run(model.graph, inputs)


def _inferred_types(model: onnx.ModelProto, inputs: list[TensorSpec]) -> dict[str, TensorSpec]:
    """ONNX's own opinion on the values that are used, to hold TVM's against."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    del bare.graph.value_info[:], bare.graph.output[:]  # declared shapes may be stale
    fixed = {spec.name: spec.shape for spec in inputs}
    for value in bare.graph.input:
        if value.name in fixed:
            code = value.type.tensor_type.elem_type
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, code, fixed[value.name]))
    try:
        inferred = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the ONNX model is not valid: {summary(error)}") from None
    used = {name for node in model.graph.node for name in node.input}
    used |= {value.name for value in model.graph.output}
    return {
        value.name: TensorSpec(
            value.name, _dtype(tensor.elem_type), tuple(axis.dim_value for axis in tensor.shape.dim)
        )
        for value in inferred
        if value.name in used
        and (tensor := value.type.tensor_type).HasField("shape")
        and tensor.elem_type
        and all(axis.HasField("dim_value") for axis in tensor.shape.dim)
    }


def _inputs(proto: onnx.GraphProto, shapes: Mapping[str, Shape]) -> list[TensorSpec]:
    initialized = {tensor.name for tensor in proto.initializer}
    inputs = [value for value in proto.input if value.name not in initialized]
    names = [value.name for value in inputs]
    if unknown := shapes.keys() - names:
        raise InputError(f"--shape names {min(unknown)!r}, but the inputs are {names}")
    specs = []
    for value in inputs:
        code = value.type.tensor_type.elem_type
        if code not in onnx.helper.get_all_tensor_dtypes() or code == onnx.TensorProto.STRING:
            raise UnsupportedError(f"input {value.name!r} is not a tensor of numbers")
        specs.append(TensorSpec(value.name, _dtype(code), _shape(value, shapes.get(value.name))))
    return specs


def _dtype(code: int) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(code).name


def _shape(value: onnx.ValueInfoProto, chosen: Shape | None) -> Shape:
    tensor = value.type.tensor_type
    declared: list[int | str] = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or "?"
        for axis in tensor.shape.dim
    ]  # fmt: skip
    if chosen is not None:
        agrees = len(chosen) == len(declared) and all(
            isinstance(old, str) or old == new for old, new in zip(declared, chosen, strict=True)
        )
        if min(chosen, default=1) < 1 or (tensor.HasField("shape") and not agrees):
            raise InputError(f"--shape gives {value.name!r} {list(chosen)}, but it is {declared}")
        return chosen
    if not tensor.HasField("shape") or any(isinstance(size, str) for size in declared[1:]):
        example = ",".join(str(size) if isinstance(size, int) else "N" for size in declared)
        raise InputError(
            f"input {value.name!r} has the open shape {declared}; "
            f"fix it with --shape {value.name}={example or 'N,...'}"
        )
    return tuple(size if isinstance(size, int) else 1 for size in declared)


class _Importer:
    def __init__(self, opset: int, expected: Mapping[str, TensorSpec]) -> None:
        self._opset, self._expected, self._emit = opset, expected, Emitter()
        self._tvm = onnx_frontend.ONNXGraphImporter({}, {})
        self._tvm.bb, self._parse_attributes = self._emit.builder, self._tvm._parse_attr
        self._values: dict[str, Expr] = self._tvm._nodes
        self._integers = IntegerPath(self._emit, self._values, opset)

    def run(self, proto: onnx.GraphProto, inputs: list[TensorSpec]) -> Graph:
        graph = self._emit.graph
        graph.inputs = inputs
        try:
            self._values |= {spec.name: self._emit.input(spec.dtype, spec.shape) for spec in inputs}
            self._add_initializers(proto)
        except Exception as error:
            raise ModelError(
                f"the model's inputs or weights cannot be read: {summary(error)}"
            ) from error
        return self._emit.build(lambda: self._convert_all(proto))

    def _add_initializers(self, proto: onnx.GraphProto) -> None:
        for tensor in proto.initializer:
            self._values[tensor.name] = constant(onnx.numpy_helper.to_array(tensor))

    def _convert_all(self, proto: onnx.GraphProto) -> list[Expr]:
        problems: list[tuple[str, str]] = []
        for index, source in enumerate(proto.node):
            node = Node(
                index, source.op_type, (source.name or "".join(source.output[:1])).split(";")[0]
            )
            self._emit.begin_node(node)
            is_ready = all(name in self._values for name in source.input if name)
            try:
                if is_ready or not problems:
                    self._convert(source, self._opset, depth=0)
                elif source.op_type not in OUR_OWN:  # an earlier problem hides all but its kind
                    limits.check_known(source)
            except Exception as error:
                problems.append((str(node), reason_for(error)))
                for name in source.output:
                    self._values.pop(name, None)
        if problems:
            raise UnsupportedError.listing(problems)
        return [self._output(value.name) for value in proto.output]

    def _convert(self, node: onnx.NodeProto, opset: int, depth: int) -> None:
        limits.check_domain(node)
        for name in filter(None, node.input):
            require(name in self._values, f"its input {name!r} is computed by no earlier node")
        inputs, kind = [self._values.get(name) for name in node.input], node.op_type
        if spell := EXPANSIONS.get(kind) or respelling(node, inputs, opset):
            for part in expand(node, spell, lambda name: len(shape_of(self._values[name]))):
                self._convert(part, _EXPANSION_OPSET, depth)
            return
        if kind == "If":
            self._bind(node.output, self._take_branch(node, inputs[0], depth))
        elif kind in CELLS:
            self._bind(node.output, convert_recurrent(self._emit, node, inputs))
        elif kind in RESIZES and (value := resized(self._emit, node, inputs, opset)) is not None:
            self._bind(node.output, [value])
        elif (arrays := folded(node, inputs, opset)) is not None:
            self._bind(list(filter(None, node.output)), list(map(constant, arrays)))
        elif kind in ("CumSum", "TopK"):
            self._bind(node.output, self._scan(node, inputs))
        else:
            self._convert_with_tvm(node, inputs, opset)
        self._integers.follow(node)

    def _scan(self, node: onnx.NodeProto, inputs: list[Expr]) -> list[Expr]:
        emit, get = self._emit, attributes_of(node).get
        given = value_of(inputs[1]) if len(inputs) > 1 else get("k")
        require(given is not None, "its second input must be a constant")
        number = int(np.ravel(given or 0)[0])
        if node.op_type == "TopK":
            return scans.top(emit, inputs[0], number, get("axis", -1), get("largest", 1))
        return [scans.running_sum(emit, inputs[0], number, get("exclusive", 0), get("reverse", 0))]

    def _take_branch(self, node: onnx.NodeProto, condition: Expr, depth: int) -> list[Expr]:
        known = value_of(condition)
        require(known is not None, "its condition must be known at compile time")
        require(depth < MAX_NESTING, f"branches are nested more than {MAX_NESTING} deep")
        branch = attributes_of(node)["then_branch" if known else "else_branch"]
        self._add_initializers(branch)
        for inner in branch.node:
            self._convert(inner, self._opset, depth + 1)
        return [self._values[value.name] for value in branch.output]

    def _convert_with_tvm(self, node: onnx.NodeProto, inputs: list[Expr], opset: int) -> None:
        limits.check_known(node)
        limits.check_use(node, inputs)
        # TVM knows no extremes of bool, so those are found among bytes.
        on_truths = node.op_type in ("ReduceMax", "ReduceMin") and dtype_of(inputs[0]) == "bool"
        if on_truths:
            self._values[node.input[0]] = self._emit(relax.op.astype(inputs[0], "uint8"))
        attributes = limits.WatchedAttributes(self._parse_attributes(node.attribute))
        self._tvm.opset, self._tvm._parse_attr = opset, lambda _: attributes
        self._tvm._construct_nodes(SimpleNamespace(node=[node]))
        attributes.check_all_read(node, opset)
        self._values.pop("", None)
        if on_truths:
            self._values[node.input[0]] = inputs[0]
            self._values[node.output[0]] = relax.op.astype(self._values[node.output[0]], "bool")
        if node.op_type == "OneHot":  # TVM widens its values to 64 bits
            hot = self._values[node.output[0]]
            self._values[node.output[0]] = relax.op.astype(hot, dtype_of(inputs[2]))
        names = [name for name in node.output if name in self._values]
        self._bind(names, [self._values[name] for name in names])

    def _bind(self, names: Sequence[str], values: list[Expr]) -> None:
        for name, value in zip(names, values, strict=False):
            expected, known = self._expected.get(name), value_of(value)
            if isinstance(value, relax.Call | relax.TupleGetItem):
                value = self._emit(value)
            elif expected and known is not None:  # TVM narrows some int64
                value = constant(known.astype(expected.dtype))
            if expected and isinstance(getattr(value, "ty", None), relax.TensorType):
                got = TensorSpec(name, str(value.ty.dtype), shape_of(value))
                require(got == expected, f"TVM computes {got}, where ONNX says {expected}")
            if name:
                self._values[name] = value

    def _output(self, name: str) -> Expr:
        if name not in self._values:
            raise ModelError(f"no node computes the output {name!r}")
        value = self._values[name]
        try:
            self._emit.graph.outputs.append(
                TensorSpec(name, *static_type(getattr(value, "ty", None)))
            )
        except UnsupportedError as error:
            raise UnsupportedError(f"output {name!r}: {error}") from None
        return value
