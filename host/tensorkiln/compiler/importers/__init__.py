"""Stage 1: a model file is translated into operators, on tensors that carry their quantization."""

from dataclasses import replace

from tensorkiln.compiler.importers.onnx.importer import import_onnx
from tensorkiln.compiler.importers.tflite.importer import import_tflite
from tensorkiln.compiler.ir import budget
from tensorkiln.compiler.ir.graph import Model
from tensorkiln.metadata import described
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options


def import_model(file: ModelFile, options: Options) -> Model:
    importer = {"onnx": import_onnx, "tflite": import_tflite}[file.format]
    budget.start()
    model = importer(file, options)
    inputs, outputs = described(file, model.inputs, model.outputs)
    return replace(model, inputs=inputs, outputs=outputs)
