"""Short float32 functions that stand in for the C library's, which are slow on these cores."""

from tensorkiln.compiler.kernels.program import Helper

_EXP = Helper(
    "exp",
    """\
/* 2^n times a series in what is left of x. It is within two units of the last place. */
static float $self(float x) {
    if (!(x > -104.0f && x < 89.0f)) return x < 0 ? 0 : x * INFINITY;
    const int32_t n = (int32_t)(x * 1.44269504f + 254.5f); /* with twice the exponent's bias */
    const float whole = (float)(n - 254), r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    const uint32_t bits[2] = {(uint32_t)(n / 2) << 23, (uint32_t)(n - n / 2) << 23};
    float halves[2]; /* so that the result can be subnormal */
    memcpy(halves, bits, sizeof halves);
    return (1.0f + (r + r * r * (0.5f + r * (1.0f / 6 + r * tail)))) * halves[0] * halves[1];
}""",
)

APPROXIMATIONS = {"exp": _EXP}
