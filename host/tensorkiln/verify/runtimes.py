"""The outside references. As a program, it runs one on arrays in a folder."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.model_file import ModelFile
from tensorkiln.tensors import Array
from tensorkiln.verify.survey import Survey

Inference = Callable[[list[Array]], list[Array]]


def tflite_micro(model: ModelFile) -> Inference:
    import tflite
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(model.data, arena_size=64 * 2**20)
    outputs = tflite.Model.GetRootAs(model.data).Subgraphs(0).OutputsLength()

    def infer(inputs: list[Array]) -> list[Array]:
        for index, array in enumerate(inputs):
            interpreter.set_input(np.array(array, order="C"), index)
        interpreter.invoke()
        return [np.array(interpreter.get_output(index)) for index in range(outputs)]

    return infer


def litert(model: ModelFile) -> Inference:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=model.data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()

    def infer(inputs: list[Array]) -> list[Array]:
        for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], np.array(array))
        interpreter.invoke()
        return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]

    return infer


def onnx_runtime(model: ModelFile) -> Inference:
    import onnxruntime

    def start(option: str) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry(option, "1")
        return onnxruntime.InferenceSession(model.path, options, ["CPUExecutionProvider"])

    # On some x86 CPUs its sums of 8-bit products saturate at 16 bits. The option against that
    # breaks some graphs, and the second avoids those kernels wherever the file allows.
    try:
        session = start("session.x64quantprecision")
    except Exception:
        session = start("session.disable_quant_qdq")
    names = [argument.name for argument in session.get_inputs()]
    return lambda inputs: list(
        session.run(None, dict(zip(names, map(np.array, inputs), strict=True)))
    )


# By name: the module that must be installed, and how to start it.
RUNTIMES = {
    "TensorFlow Lite Micro": ("tflite_micro", tflite_micro),
    "LiteRT": ("ai_edge_litert", litert),
    "ONNX Runtime": ("onnxruntime", onnx_runtime),
}


def reference_for(model: ModelFile) -> str:
    if model.format == "onnx":
        return "ONNX Runtime"
    survey = Survey.of(model)
    is_for_micro = survey.computes_codes and not survey.is_beyond_micro
    return "TensorFlow Lite Micro" if is_for_micro else "LiteRT"


def _main(name: str, model: str, folder: str, count: str) -> None:
    infer = RUNTIMES[name][1](ModelFile.read(model))
    with np.load(Path(folder, "inputs.npz")) as archive:
        inputs = list(archive.values())
    results = [infer([array[index] for array in inputs]) for index in range(int(count))]
    np.savez(Path(folder, "outputs.npz"), *map(np.stack, zip(*results, strict=True)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
