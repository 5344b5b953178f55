"""All use of TVM's Relax and of its importers. Elsewhere the compiler knows only TIR.

ops              the operators in which a converter or a rule may write a computation
bridge           turns such a computation into nodes, and nodes back into Relax
definitions      what our own operators mean in Relax
onnx_frontend    TVM's converters, for the operators that have none of ours
tflite_frontend
fusion           the pass in which TVM makes loops of the operators that have no layer
"""
