"""Another file of the same network, as training it again would give."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def retrained(path, target, seed=1):
    """With other weights, biases, scales, zero points and names."""
    model, random = schema.ModelT.InitFromPackedBuf(path.read_bytes()), np.random.default_rng(seed)
    drawn = {}  # what was quantized alike stays so
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            tensor.name += b"_1"
            buffer, quantization = model.buffers[tensor.buffer], tensor.quantization
            is_constant = buffer.data is not None and len(buffer.data) > 0
            if not _is_quantized(tensor):
                if is_constant and tensor.type == schema.TensorType.FLOAT32:
                    values = buffer.data.view(np.float32)
                    factors = random.uniform(0.8, 1.2, values.shape).astype(np.float32)
                    buffer.data = (values * factors).view(np.uint8)
            elif is_constant:
                size = len(buffer.data) // (
                    1 if tensor.shape is None else int(np.prod(tensor.shape))
                )
                buffer.data = random.permutation(buffer.data.reshape(-1, size)).ravel()
                quantization.scale = quantization.scale * np.float32(random.uniform(0.8, 1.2))
            elif np.log2(quantization.scale[0]) % 1:  # a power of two is an operator's demand
                zero = random.choice([0, -128, random.integers(-60, 60)])
                fresh = random.uniform(0.7, 1.4), zero * (tensor.type == schema.TensorType.INT8)
                old = float(quantization.scale[0]), int(quantization.zeroPoint[0])
                factor, zero = drawn.setdefault(old, fresh)
                quantization.scale, quantization.zeroPoint = np.float32([old[0] * factor]), [zero]
        for operator in graph.operators:
            _rescale_bias([graph.tensors[index] for index in operator.inputs if index >= 0])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    target.write_bytes(builder.Output())
    return target


def _is_quantized(tensor):
    quantization = tensor.quantization
    return quantization is not None and quantization.scale is not None and len(quantization.scale)


def _rescale_bias(operands):
    if len(operands) == 3 and all(map(_is_quantized, operands)):
        source, weights, bias = (each.quantization for each in operands)
        if operands[2].type in (schema.TensorType.INT32, schema.TensorType.INT64):
            bias.scale = source.scale[0] * weights.scale
