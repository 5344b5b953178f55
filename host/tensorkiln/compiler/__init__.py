"""The compiler, and the only package that imports TVM. Read `ir` first, then `pipeline`."""
