"""Patches as the pairs of 16-bit lanes that SMLAD takes."""

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.loops.copiers import BlockCopier
from tensorkiln.compiler.kernels.loops.patches import Widened
from tensorkiln.compiler.kernels.program import Helper, operations

_WIDEN = Helper(
    "widen",
    """\
/* Elements 0 and 2 as the halves of one word, and 1 and 3 as those of another. */
$inline void $self(const int8_t *from, uint32_t *even, uint32_t *odd) {
    uint32_t word;
    ${NAME}_MEMCPY(&word, from, 4);
#ifdef ${NAME}_NO_ASSEMBLY
    *even = __sxtb16(word), *odd = __sxtb16(word >> 8);
#else /* GCC has no intrinsics for these before version 10, and does not fold the rotation */
    __asm__("sxtb16 %0, %1" : "=r"(*even) : "r"(word));
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(*odd) : "r"(word));
#endif
}""",
    cost=operations(load=1, arithmetic=2, store=2),
)

_PAIR = Helper(
    "pair",
    """\
$inline uint32_t $self(int32_t low, int32_t high) {
    return ((uint32_t)low & 0xffffu) | (uint32_t)high << 16;
}""",
    cost=operations(arithmetic=2),
)


class _Halves(Widened):
    unit: tuple[int, ...] = (0, 2, 1, 3)

    def widen(self, k: KernelBuilder, source: Place, words: list[Place]) -> None:
        k.call(_WIDEN, source.pointer(), *(word.pointer() for word in words))

    def pair(self, k: KernelBuilder, low: Expr, high: Expr) -> Expr:
        return k.value_of(_PAIR, low, high, dtype="uint32")


class _Shorts(_Halves):
    unit = (0, 1)

    def widen(self, k: KernelBuilder, source: Place, words: list[Place]) -> None:
        self.copier.copy(k, words[0], source, 1)


def lanes_of(layer: Conv, pixels: int) -> Widened:
    return (_Shorts if layer.input_dtype == "int16" else _Halves)(layer, pixels, BlockCopier())
