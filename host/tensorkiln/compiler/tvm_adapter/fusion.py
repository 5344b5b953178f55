"""TVM lowers and fuses the operators that are left, and each of its functions becomes a layer."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax import transform

from tensorkiln.compiler.ir import budget, operators
from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Expr, Graph, Node, Origins, Tensor, does, require
from tensorkiln.compiler.ir.layers import Fused, Layer
from tensorkiln.compiler.tvm_adapter.bridge import defined, from_relax, legalizer, module_of
from tensorkiln.compiler.tvm_adapter.refusals import refused_by_tvm
from tensorkiln.errors import UnsupportedError

_NOT_LOWERED = "it cannot be turned into loops of a fixed size"


def fuse_with_tvm(graph: Graph) -> Graph:
    if all(isinstance(node.operation, Layer) for node in graph.nodes):
        return graph
    return _Fusion(graph).run()


def _bindings(function: Any) -> list[Any]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _callee(value: Expr) -> str | None:
    """The TIR function or the layer that `value` calls."""
    is_call = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    match value.op.name if is_call else None:
        case "relax.call_tir":
            return str(value.args[0].name_hint)
        case "relax.call_dps_packed":
            return str(value.args[0].global_symbol)
    return None


class _Fusion:
    """A layer goes through TVM's passes as a call of an external function, which they leave be."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._problems = graph, list[tuple[str, str]]()
        self._layers: dict[str, Node] = {}  # by symbol
        self._origins: dict[str, Origins] = {}  # by TIR function
        self._charge_for_folding()
        self._module, self._sources = module_of(graph, self._call)

    def run(self) -> Graph:
        self._check()
        self._apply(
            transform.DecomposeOpsForInference(),
            legalizer(),
            transform.FoldConstant(),
        )
        self._separate_callees()
        self._check()
        self._apply(
            transform.DeadCodeElimination(), transform.AnnotateTIROpPattern(), transform.FuseOps()
        )
        for name, function in self._module.functions.items():
            if isinstance(function, relax.Function) and name.name_hint != "main":
                members = filter(None, (_callee(each.value) for each in _bindings(function)))
                origins = (origin for member in members for origin in self._origins[member])
                self._origins[name.name_hint] = tuple(dict.fromkeys(origins))
        self._apply(transform.FuseTIR())
        return self._read_back()

    def _call(self, node: Node, *inputs: Expr) -> Expr:
        if not isinstance(node.operation, Layer):
            try:
                with refused_by_tvm():
                    call = relax.BlockBuilder.current().normalize(defined(node, *inputs))
                return _checked(node, call)
            except UnsupportedError as error:
                self._refuse(node.origins, str(error))
        self._layers[symbol := f"layer.{len(self._layers)}"] = node
        types = [relax.TensorType(each.shape, each.dtype) for each in node.outputs]
        return relax.call_dps_packed(symbol, relax.Tuple(list(inputs)), types)

    def _charge_for_folding(self) -> None:
        known = set[Tensor]()
        for node in self._graph.nodes:
            is_known = all(each in known or each.data is not None for each in node.inputs)
            if is_known and does(node, operators.Operator):
                known.update(node.outputs)
                elements = sum(each.count for each in node.outputs)
                try:
                    budget.spend(elements, elements * _terms(node))
                except UnsupportedError as error:
                    self._refuse(node.origins, str(error))
                    self._check()

    def _refuse(self, origins: Origins, reason: str) -> None:
        self._problems += [(str(origin), reason) for origin in origins]

    def _check(self) -> None:
        if self._problems:
            raise UnsupportedError.listing(dict.fromkeys(self._problems))

    def _apply(self, *passes: Any) -> None:
        try:
            with refused_by_tvm():
                self._module = tvm.transform.Sequential(passes)(self._module)
        except UnsupportedError as error:
            # A pass stops at its first failure and does not say where, so each node is tried alone.
            nodes = [node for node in self._graph.nodes if not isinstance(node.operation, Layer)]
            for node in [each for each in nodes if not _works_alone(each)] or nodes:
                self._refuse(node.origins, _NOT_LOWERED)
            raise UnsupportedError.listing(dict.fromkeys(self._problems)) from error

    def _separate_callees(self) -> None:
        """Gives every call a function of its own, whose name then leads back to the node."""
        main, bindings, origins = self._module["main"], [], Origins()
        # A pass puts the variables that it adds before the one that they help to compute.
        for binding in reversed(_bindings(main)):
            value, callee = binding.value, _callee(binding.value)
            origins = (
                self._sources[binding.var].origins if binding.var in self._sources else origins
            )
            if callee and value.op.name == "relax.call_tir":
                self._origins[name := f"call{len(self._origins)}"] = origins
                self._module[name] = self._module[value.args[0]].with_attr("kiln.call", name)
                own = self._module.get_global_var(name)
                relax.expr._update_type(own, value.args[0].ty)
                value = relax.Call(value.op, [own, *value.args[1:]], value.attrs, value.ty_args)
            elif callee not in self._layers and (
                isinstance(value, relax.Call) or isinstance(binding, relax.MatchCast)
            ):
                self._refuse(origins, _NOT_LOWERED)
            bindings.append(relax.VarBinding(binding.var, value))
        self._check()
        body = relax.SeqExpr([relax.DataflowBlock(bindings[::-1])], main.body.body)
        self._module["main"] = relax.Function(main.params, body, main.ret_ty, attrs=main.attrs)
        self._apply(transform.Normalize())

    def _read_back(self) -> Graph:
        main, builder = self._module["main"], Builder()
        values = self._sources | dict(zip(main.params, self._graph.inputs, strict=True))

        def read(value: Expr) -> Any:
            match value:
                case relax.Tuple():
                    return list(map(read, value.fields))
                case relax.TupleGetItem():
                    return read(value.tuple_value)[value.index]
                case tvm.ir.GenericConst() if value not in values:
                    return Tensor.constant(value.value.numpy())
            return values[value]

        for binding in _bindings(main):
            if not (callee := _callee(binding.value)):
                values[binding.var] = read(binding.value)
                continue
            is_tuple, inputs = (
                isinstance(binding.var.ty, relax.TupleType),
                read(binding.value.args[1]),
            )
            results = list(map(from_relax, binding.var.ty.fields if is_tuple else [binding.var.ty]))
            if node := self._layers.get(callee):
                layer, builder.origins = node.operation, node.origins
            else:
                builder.origins, function = self._origins[callee], self._module[callee]
                name = "_".join(origin.operator.lower() for origin in builder.origins[:3])
                layer = Fused(
                    tuple(inputs), tuple(results), name, function, _multiply_adds(function)
                )
            builder.add(layer, inputs, *results)
            values[binding.var] = results if is_tuple else results[0]
        return builder.graph(self._graph.inputs, read(main.body.body))


def _terms(node: Node[operators.Operator]) -> int:
    """How many values go into one element of its result, at most."""
    operator, largest = node.operation, max((each.count for each in node.inputs), default=1)
    if isinstance(operator, operators.OnElements | operators.Move) or operator.selected(1):
        return 1
    if isinstance(operator, operators.OnImages):
        return operator.window.taps * operator.window.channels
    return max(math.isqrt(largest), largest // max(node.result.count, 1))


def _checked(node: Node, call: Expr) -> Expr:
    types = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
    for got, wanted in zip(map(from_relax, types), node.outputs, strict=True):
        is_alike = (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        require(is_alike, f"it gives {got.dtype} {list(got.shape)}, which its output is not")
    name = call.op.name if isinstance(call, relax.Call) and isinstance(call.op, tvm.ir.Op) else ""
    if name in ("relax.argmax", "relax.argmin"):
        # TVM answers -1 when every value is the end of its type, as saturated codes often are.
        return relax.op.maximum(call, relax.const(0, node.result.dtype))
    return call


def _works_alone(node: Node) -> bool:
    inputs = [each for each in dict.fromkeys(node.inputs) if each.data is None]
    try:
        with refused_by_tvm():
            legalizer()(module_of(Graph([node], inputs, node.outputs))[0])
    except UnsupportedError:
        return False
    return True


def _multiply_adds(function: Any) -> int:
    counts = []

    def count(block: Any) -> None:
        value = getattr(block.body, "value", None)
        if block.init is not None and isinstance(value, tirx.Add) and isinstance(value.b, tirx.Mul):
            counts.append(math.prod(int(axis.dom.extent) for axis in block.iter_vars))

    tvm_ffi.structural_walk(function.body, (s_tir.SBlock, count))
    return sum(counts)
