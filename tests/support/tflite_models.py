"""Writes TFLite files with LiteRT's own schema classes, and asks the references about them."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tensorkiln.model_file import ModelFile
from tensorkiln.verify import runtimes

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
NONE, RELU, RELU_N1_TO_1, RELU6 = range(4)


class TfliteModel:
    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

    def tensor(self, shape, dtype, scale=None, zero_point=0, *, axis=0, name=None):
        index = len(self.graph.tensors)
        tensor = schema.TensorT(
            shape=list(shape),
            type=getattr(schema.TensorType, np.dtype(dtype).name.upper()),
            name=f"t{index}" if name is None else name,
        )
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero_point] * len(scales), quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return index

    def input(self, *arguments, **settings):
        self.graph.inputs.append(self.tensor(*arguments, **settings))
        return self.graph.inputs[-1]

    def constant(self, data, scale=None, **settings):
        index = self.tensor(data.shape, data.dtype, scale, **settings)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        return index

    def operator(self, kind, inputs, output, options=None, **fields):
        is_builtin = hasattr(schema.BuiltinOperator, kind)
        code = getattr(schema.BuiltinOperator, kind if is_builtin else "CUSTOM")
        operator = schema.OperatorT(
            len(self.model.operatorCodes), list(inputs), np.ravel(output).tolist()
        )
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")(**fields)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), None if is_builtin else kind, 1, code)
        )
        self.graph.operators.append(operator)
        return output

    def variable(self, *arguments, **settings):
        index = self.tensor(*arguments, **settings)
        self.graph.tensors[index].isVariable = True
        return index

    def shape(self, index):
        return tuple(self.graph.tensors[index].shape)

    def scale(self, index):
        return self.graph.tensors[index].quantization.scale[0]

    def zero_point(self, index):
        return self.graph.tensors[index].quantization.zeroPoint[0]

    def save(self, path, *outputs):
        self.graph.outputs = list(outputs or self.graph.operators[-1].outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def slid(size, taps, stride, dilation, padding):
    """How many outputs a window gives along one axis."""
    return -(-(size if padding == SAME else size - (taps - 1) * dilation) // stride)


def reference(path, inputs):
    """The reference runtime's outputs for inputs that have a leading axis of samples."""
    model = ModelFile.read(path)
    infer = runtimes.RUNTIMES[runtimes.reference_for(model)][1](model)
    results = [infer(list(sample)) for sample in zip(*inputs, strict=True)]
    return [np.stack(arrays) for arrays in zip(*results, strict=True)]
