"""Chooses a kernel for each layer, by what the machine says that it costs."""
