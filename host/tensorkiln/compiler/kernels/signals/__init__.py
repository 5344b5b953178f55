"""Kernels for sound and vibration, in plain C99."""
