"""How Helium's kernels reach memory."""

from typing import Any

from tensorkiln.compiler.kernels.loops.copiers import BlockCopier
from tensorkiln.compiler.kernels.routines import Address, Register, Routine

VECTORS = BlockCopier(sizes=(1, 4, 16))
REACH = range(-127, 128)  # of a load or a store of bytes


def streamed(r: Routine, load: str, nbytes: int) -> Register:
    """The next vector of the weights, which are a routine's second argument."""
    vector: Register = r(load, Address(r.arguments[1], nbytes, "after"))
    return vector


def predicated(r: Routine, name: str, lanes: Register | None, *operands: Any) -> Any:
    """A load or a store of only those lanes, or else of all."""
    return r(f"{name} if", *operands, lanes) if lanes else r(name, *operands)
