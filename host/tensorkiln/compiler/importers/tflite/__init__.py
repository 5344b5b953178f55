"""TensorFlow Lite: our own import for integer operators, and TVM's for the rest."""
