"""What the stages of the compiler say to each other. Read it in this order:

graph       tensors with their quantization, nodes, and the graph that holds them
operators   what a model means, in terms that belong to no file format
layers      what a kernel computes, to the bit
builder     how importers and passes add nodes

Convolutions and pools are in `window_layers`, and other kinds of layer have modules of their own
too. `windows`, `rows`, `formula` and `fixed_point` are the terms in which layers are stated.
"""
