"""Arrays of bytes in C source, as `xxd -i` and TensorFlow Lite Micro's tools write models."""

import re

from tensorkiln.support.text import decoded

SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inc")

_NOT_CODE = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
# After the brackets may come attributes, such as PROGMEM or DATA_ALIGN_ATTRIBUTE.
_ARRAY = re.compile(r"\b(\w+)\s*\[[^\[\]]*\][\w\s()]*=?\s*\{([^{}]*)\}")
_INTEGER = re.compile(r"(-?)(?:0x([0-9a-f]+)|(0[0-7]*)|([0-9]{1,3}))u?", re.IGNORECASE)


def byte_arrays(source: bytes) -> list[tuple[str, bytes]]:
    """Each array's name and contents. Arrays that hold anything but bytes are left out."""
    arrays = []
    for name, body in _ARRAY.findall(_NOT_CODE.sub(" ", decoded(source))):
        items = "".join(body.split()).removesuffix(",").split(",")
        values = {item: _byte(item) for item in set(items)}
        if min(values.values()) >= 0:
            arrays.append((name, bytes(map(values.__getitem__, items))))
    return arrays


def _byte(literal: str) -> int:
    """From 0 to 255, or -1 if it is no byte. A negative value is taken in two's complement."""
    if not (found := _INTEGER.fullmatch(literal)):
        return -1
    sign, hexadecimal, octal, decimal = found.groups()
    value = int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)
    return value & 0xFF if -128 <= value < 256 else -1
