/* After the system's headers, which need them, GNU C's macros are gone and its words are errors. */
#pragma GCC system_header
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#ifdef __ARM_FEATURE_SAT
#include <arm_acle.h>
#endif
#ifdef __ARM_FEATURE_MVE
#include <arm_mve.h>
#endif

#undef __GNUC__
#undef __clang__
#undef __thumb__
#undef __thumb2__
#undef __ARMEL__
#undef __ELF__
#undef __attribute__
#undef __extension__
#pragma GCC poison asm __asm __asm__ __attribute__ __extension__ __typeof__ __atomic_signal_fence
#pragma GCC poison __builtin_assume_aligned __builtin_clz __builtin_constant_p __builtin_memcpy
