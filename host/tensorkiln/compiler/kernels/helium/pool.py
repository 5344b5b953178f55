"""Pooling on the lanes of a vector."""

from tensorkiln.compiler.kernels.dsp.pool import LARGEST as LARGEST_WORD
from tensorkiln.compiler.kernels.dsp.pool import SUMS as SUMS_WORD
from tensorkiln.compiler.kernels.program import Helper, operations

HAS_HELIUM = "defined(__ARM_FEATURE_MVE) && !defined(${NAME}_NO_ASSEMBLY)"
LARGEST = Helper(
    "largest16",
    f"""\
$inline void $self(const int8_t *from, int8_t *to, int32_t height, int32_t width,
                   int32_t row_step, int32_t column_step) {{
#if {HAS_HELIUM}
    typedef int8_t __attribute__((vector_size(16))) vector;
    typedef vector __attribute__((aligned(1), may_alias)) stored;
    vector largest = (vector){{0}} - 127 - 1;
    for (int32_t y = 0; y < height; y++) {{
        for (int32_t x = 0; x < width; x++) {{
            const vector next = *(const stored *)(from + y * row_step + x * column_step);
            __asm__("vmax.s8 %q0, %q0, %q1" : "+w"(largest) : "w"(next));
        }}
    }}
    *(stored *)to = largest;
#else
    for (int32_t i = 0; i < 16; i += 4) {{
        $largest4(from + i, to + i, height, width, row_step, column_step);
    }}
#endif
}}""",
    (LARGEST_WORD,),
    cost=operations(per=[2, 3], load=1, arithmetic=3),
)

SUMS = Helper(
    "sums8",
    f"""\
$inline void $self(const int8_t *from, int16_t *to, int32_t height, int32_t width,
                   int32_t row_step, int32_t column_step) {{
#if {HAS_HELIUM}
    typedef int16_t __attribute__((vector_size(16))) vector;
    typedef vector __attribute__((aligned(2), may_alias)) stored;
    vector sums = {{0}}, next;
    for (int32_t y = 0; y < height; y++) {{
        for (int32_t x = 0; x < width; x++) {{
            const int8_t *pixel = from + y * row_step + x * column_step;
            __asm__("vldrb.s16 %q0, [%1]" : "=w"(next) : "l"(pixel) : "memory");
            __asm__("vadd.i16 %q0, %q0, %q1" : "+w"(sums) : "w"(next));
        }}
    }}
    *(stored *)to = sums;
#else
    $sums4(from, to, height, width, row_step, column_step);
    $sums4(from + 4, to + 4, height, width, row_step, column_step);
#endif
}}""",
    (SUMS_WORD,),
    cost=operations(per=[2, 3], load=1, arithmetic=3, turn=1),
)
