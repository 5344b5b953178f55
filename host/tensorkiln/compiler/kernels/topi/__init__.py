"""Kernels for the long tail of operators, from TVM's operator library."""
