"""The innermost code of the fast kernels, as instructions over virtual registers.

A generator writes a `Routine`. `compilation` then gives it registers and an order for the core,
which also tells its cost, and prints it both as assembly and as C.
"""

from tensorkiln.compiler.kernels.routines.builder import Cursor, Routine
from tensorkiln.compiler.kernels.routines.code import Address, Register

__all__ = ["Address", "Cursor", "Register", "Routine"]
