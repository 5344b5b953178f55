"""Stage 1: a model file is translated into operators, on tensors that carry their quantization."""

from dataclasses import replace

from tensorkiln.compiler.importers.tflite.importer import import_tflite
from tensorkiln.compiler.ir import budget
from tensorkiln.compiler.ir.graph import Model
from tensorkiln.metadata import described
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options


def import_model(file: ModelFile, options: Options) -> Model:
    budget.start()
    if file.format == "onnx":  # which is slow to import
        from tensorkiln.compiler.importers.onnx.importer import import_onnx

        model = import_onnx(file, options)
    else:
        model = import_tflite(file, options)
    inputs, outputs = described(file, model.inputs, model.outputs)
    return replace(model, inputs=inputs, outputs=outputs)
