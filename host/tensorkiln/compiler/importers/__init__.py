"""Stage 1: a model file becomes one Relax graph, in which quantized operators stay integer."""

from tensorkiln.compiler.importers.graph import Graph
from tensorkiln.compiler.importers.onnx.importer import import_onnx
from tensorkiln.compiler.importers.tflite.importer import import_tflite
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options


def import_model(model: ModelFile, options: Options) -> Graph:
    importer = {"onnx": import_onnx, "tflite": import_tflite}[model.format]
    return importer(model, options.shapes)
