"""Pooling on the four bytes of a word."""

from tensorkiln.compiler.kernels.program import Helper, operations

LARGEST = Helper(
    "largest4",
    """\
$inline void $self(const int8_t *from, int8_t *to, int32_t height, int32_t width,
                   int32_t row_step, int32_t column_step) {
    uint32_t largest = 0x80808080u, word, difference;
    for (int32_t y = 0; y < height; y++) {
        for (int32_t x = 0; x < width; x++) {
            __builtin_memcpy(&word, from + y * row_step + x * column_step, 4);
            __asm__("ssub8 %1, %0, %2\\nsel %0, %0, %2"
                    : "+r"(largest), "=&r"(difference) : "r"(word) : "cc");
        }
    }
    __builtin_memcpy(to, &largest, 4);
}""",
    cost=operations(per=[2, 3], load=1, arithmetic=3),
)

SUMS = Helper(
    "sums4",
    """\
$inline void $self(const int8_t *from, int16_t *to, int32_t height, int32_t width,
                   int32_t row_step, int32_t column_step) {
    uint32_t even = 0, odd = 0, word;
    for (int32_t y = 0; y < height; y++) {
        for (int32_t x = 0; x < width; x++) {
            __builtin_memcpy(&word, from + y * row_step + x * column_step, 4);
            __asm__("sxtab16 %0, %0, %1" : "+r"(even) : "r"(word));
            __asm__("sxtab16 %0, %0, %1, ror #8" : "+r"(odd) : "r"(word));
        }
    }
    to[0] = (int16_t)even, to[2] = (int16_t)(even >> 16);
    to[1] = (int16_t)odd, to[3] = (int16_t)(odd >> 16);
}""",
    cost=operations(per=[2, 3], load=1, arithmetic=3, turn=1),
)
