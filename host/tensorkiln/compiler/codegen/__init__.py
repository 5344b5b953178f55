"""Stage 5: a plan becomes C99 kernels, linked parameters, a header and a manifest."""

from tensorkiln.compiler.codegen.emit import emit_bundle

__all__ = ["emit_bundle"]
