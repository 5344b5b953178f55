"""Lets TVM's importer use LiteRT's schema.

TVM imports each class of the schema as `from tflite.NAME import NAME`, inside its converters. The
package `tflite` is an older build of the same schema that cannot write files, so we do without it.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

from ai_edge_litert import schema_py_generated as schema

_ALIASES = {f"tflite.{name}": schema for name in vars(schema) if name[0].isupper()}
_LOCK = threading.RLock()


@contextlib.contextmanager
def schema_aliased() -> Iterator[None]:
    """The aliases are temporary, as the program that calls us may use the real `tflite`."""
    with _LOCK:
        hidden = {name: sys.modules[name] for name in _ALIASES if name in sys.modules}
        sys.modules.update(_ALIASES)
        try:
            yield
        finally:
            for name in _ALIASES:
                del sys.modules[name]
            sys.modules.update(hidden)
