"""What Helium's routines share."""

import contextlib
from collections.abc import Iterator

from tensorkiln.compiler.kernels.assembly import Thumb2
from tensorkiln.compiler.kernels.movers import BlockMover

HAS_HELIUM = "defined(__ARM_FEATURE_MVE)"
VECTORS = BlockMover(sizes=(1, 4, 16))
REACH = range(-127, 128)  # of a load or a store of bytes
STREAM = "r1"


@contextlib.contextmanager
def low_overhead_loop(asm: Thumb2, times: int) -> Iterator[None]:
    """Takes lr. Its body must stay below 4 KB."""
    if times == 1:
        yield
        return
    asm.set("lr", times)
    asm("dls lr, lr")
    top = asm.label(times)
    yield
    asm(f"le lr, {top}")


def predicated(asm: Thumb2, is_partial: object, mnemonic: str, rest: str) -> None:
    if is_partial:
        asm("vpst")
    asm(f"{mnemonic}t{rest}" if is_partial else f"{mnemonic}{rest}")
