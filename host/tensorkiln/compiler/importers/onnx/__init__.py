"""ONNX: our own import for quantized and recurrent operators, and TVM's for the rest."""
