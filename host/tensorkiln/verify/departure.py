"""Finds the first layer at which a device departs from the reference.

Each probe is the model's own file with an inner tensor as its output, so the compiler and the
reference need no mode for it. They go in order, not by bisection: a later layer can hide a fault.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensorkiln.batches import Batch
from tensorkiln.errors import DoesNotFitError, ModelError, WrongBuildError
from tensorkiln.model_file import ModelFile
from tensorkiln.rpc.device import Device
from tensorkiln.verify.comparison import verify

Cut = tuple[str, Callable[[], bytes]]  # a node, and the file that ends with it


def first_departure(
    model: ModelFile, batch: Batch, deploy: Callable[[Path], Device], **options: Any
) -> str | None:
    cuts = _onnx_cuts(model) if model.format == "onnx" else _tflite_cuts(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, model.path.name)

        def differs(cut: Cut) -> bool:
            path.write_bytes(cut[1]())
            try:
                with deploy(path) as device:
                    return not verify(device, ModelFile.read(path), batch, **options).agrees
            except (ModelError, DoesNotFitError, WrongBuildError):  # this one cannot be tried
                return False

        return next((cut[0] for cut in cuts if differs(cut)), None)


def _tflite_cuts(model: ModelFile) -> list[Cut]:
    import tflite

    graph = tflite.Model.GetRootAs(model.data).Subgraphs(0)

    def ending_at(tensor: int) -> bytes:
        data = bytearray(model.data)
        outputs = tflite.Model.GetRootAs(data).Subgraphs(0).OutputsAsNumpy()
        outputs[:] = tensor
        return bytes(data)

    cuts: list[Cut] = []
    for index in range(graph.OperatorsLength()):
        if graph.Operators(index).OutputsLength():
            tensor = graph.Operators(index).Outputs(0)
            name = (graph.Tensors(tensor).Name() or b"").decode(errors="replace").split(";")[0]
            cuts.append((f"#{index} {name!r}", partial(ending_at, tensor)))
    return cuts


def _onnx_cuts(model: ModelFile) -> list[Cut]:
    import onnx

    proto = model.load_onnx()

    def ending_at(value: str) -> bytes:
        del proto.graph.output[:]
        proto.graph.output.append(onnx.ValueInfoProto(name=value))
        return bytes(proto.SerializeToString())

    # In a quantized graph, only codes are what the kernels compute.
    is_quantized = any(node.op_type == "QuantizeLinear" for node in proto.graph.node)
    return [
        (
            f"#{index} {node.op_type} {node.name or node.output[0]!r}",
            partial(ending_at, node.output[0]),
        )
        for index, node in enumerate(proto.graph.node)
        if node.output[0] and (not is_quantized or node.op_type.startswith("Q"))
    ]
