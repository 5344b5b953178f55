"""Pooling on the lanes of a vector."""

from tensorkiln.compiler.kernels.dsp import pool as words
from tensorkiln.compiler.kernels.program import Helper

_BY_WORDS = """\
    for (int32_t i = 0; i < {}; i += 4) {{
        ${}(from + i, to + i, height, width, row_step, column_step);
    }}""".format
_LARGEST = words.over_window(
    "int8_t",
    "int8x16_t largest = vdupq_n_s8(INT8_MIN);",
    "            largest = vmaxq_s8(largest, vldrbq_s8(pixel));",
    "vstrbq_s8(to, largest);",
    otherwise=_BY_WORDS(16, "largest4"),
)
_SUMS = words.over_window(
    "int16_t",
    "int16x8_t sums = vdupq_n_s16(0);",
    "            sums = vaddq_s16(sums, vldrbq_s16(pixel));",
    "vstrhq_s16(to, sums);",
    otherwise=_BY_WORDS(8, "sums4"),
)
LARGEST = Helper("largest16", _LARGEST, (words.LARGEST,), words.LARGEST.cost)
SUMS = Helper("sums8", _SUMS, (words.SUMS,), words.SUMS.cost)
