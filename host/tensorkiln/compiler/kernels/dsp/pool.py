"""Pooling on the four bytes of a word."""

from tensorkiln.compiler.kernels.program import Helper, operations


def over_window(result: str, start: str, each: str, end: str, otherwise: str = "") -> str:
    """A helper's source. `each` takes in a `pixel`. With `otherwise`, the rest needs Helium."""
    body = f"""\
    {start}
    for (int32_t y = 0; y < height; y++) {{
        for (int32_t x = 0; x < width; x++) {{
            const int8_t *pixel = from + y * row_step + x * column_step;
{each}
        }}
    }}
    {end}"""
    if otherwise:
        body = f"#ifdef __ARM_FEATURE_MVE\n{body}\n#else\n{otherwise}\n#endif"
    return f"""\
$inline void $self(const int8_t *from, {result} *to, int32_t height, int32_t width,
                   int32_t row_step, int32_t column_step) {{
{body}
}}"""


_LARGER = """\
            ${NAME}_MEMCPY(&word, pixel, 4);
#ifdef ${NAME}_NO_ASSEMBLY
            (void)__ssub8(largest, word); /* for its flags */
            largest = __sel(largest, word);
#else
            uint32_t difference;
            __asm__("ssub8 %1, %0, %2\\nsel %0, %0, %2"
                    : "+r"(largest), "=&r"(difference) : "r"(word) : "cc");
#endif"""
_START, _END = "uint32_t largest = 0x80808080u, word;", "${NAME}_MEMCPY(to, &largest, 4);"
_COST = operations(per=[2, 3], load=1, arithmetic=3)
LARGEST = Helper("largest4", over_window("int8_t", _START, _LARGER, _END), cost=_COST)

_ADD = """\
            ${NAME}_MEMCPY(&word, pixel, 4);
#ifdef ${NAME}_NO_ASSEMBLY
            even = __sxtab16(even, word), odd = __sxtab16(odd, word >> 8);
#else
            __asm__("sxtab16 %0, %0, %1" : "+r"(even) : "r"(word));
            __asm__("sxtab16 %0, %0, %1, ror #8" : "+r"(odd) : "r"(word));
#endif"""
_STORE = """to[0] = (int16_t)even, to[2] = (int16_t)(even >> 16);
    to[1] = (int16_t)odd, to[3] = (int16_t)(odd >> 16);"""
SUMS = Helper(
    "sums4",
    over_window("int16_t", "uint32_t even = 0, odd = 0, word;", _ADD, _STORE),
    cost=operations(per=[2, 3], load=1, arithmetic=3, turn=1),
)
