"""Short float32 functions that stand in for the C library's, which are slow on these cores.

Each is within 10**-6 of the true value, relative to it.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tensorkiln.compiler.kernels.program import Helper

_EXP = Helper(
    "exp",
    """\
/* 2^n times a polynomial in what is left of x. Near the ends of float, 2^n takes two factors. */
$inline float $self(float x) {
    const int is_far = !(x * x < 87.0f * 87.0f);
    if (is_far) {
        if (x != x) return x;
        x = x < -110 ? -110 : x > 110 ? 110 : x;
    }
    const int32_t whole = (int32_t)(x * 1.44269504f + 255.5f) - 255;
    const int32_t biased = whole + (!is_far ? 127 : x < 0 ? 127 + 64 : 127 - 64);
    const float n = (float)whole, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const float tail = 0.4999923f + r * (0.16667115f + r * (0.041890274f + r * 0.008312508f));
    const uint32_t bits = (uint32_t)biased << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    const float y = (1.0f + (r + r * r * tail)) * power;
    return !is_far ? y : x < 0 ? y * 0x1p-64f : y * 0x1p64f;
}""",
)


def _saturating(function: Callable[[float], float], end: int) -> Helper:
    """For an odd function that is 1 from `end` on."""

    def quartic(piece: int) -> str:
        def ratio(t: float) -> float:
            return function((piece + t) / 4) / ((piece + t) / 4)

        fit = Chebyshev.interpolate(np.vectorize(ratio), 4, [0, 1]).convert(kind=Polynomial)
        return ", ".join(f"{c:z.9f}f" for c in fit.coef)

    rows = "\n".join(f"        {{{quartic(piece)}}}," for piece in range(4 * end))
    return Helper(
        function.__name__,
        f"""\
/* x times a polynomial, of which there is one for each quarter up to {end}. */
static float $self(float x) {{
    static const float pieces[{4 * end}][5] = {{
{rows}
    }};
    const float place = 4 * fabsf(x);
    if (!(place < {4 * end})) return x < 0 ? -1 : x > 0 ? 1 : x;
    const int32_t piece = (int32_t)place;
    const float *c = pieces[piece], t = place - (float)piece;
    const float y = x * (c[0] + t * (c[1] + t * (c[2] + t * (c[3] + t * c[4]))));
    return piece < 12 || fabsf(y) < 1 ? y : x < 0 ? -1 : 1; /* rounding must not pass 1 */
}}""",
    )


APPROXIMATIONS = {"erf": _saturating(math.erf, 4), "exp": _EXP, "tanh": _saturating(math.tanh, 9)}
