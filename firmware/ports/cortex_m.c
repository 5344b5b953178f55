/* Sleep and faults on any Cortex-M. */
#include "kiln_bare_metal.h"

#define SCB_AIRCR KILN_REGISTER(0xE000ED0C)
#define SCB_CFSR KILN_REGISTER(0xE000ED28)

enum { AIRCR_SYSTEM_RESET = 0x05FA0004, CFSR_STACK_OVERFLOW = 1 << 20, FRAME_PC = 6, FRAME_WORDS = 8 };
enum { LAST_BYTE_TURNS = 50000 }; /* lets the UART finish before the reset cuts it off */

void kiln_sleep_until(unsigned irq) {
    const uint32_t bit = 1u << irq % 32;
    /* A masked interrupt still ends WFI. It stays pending from before, so no byte is slept over. */
    __asm__ volatile("cpsid i" ::: "memory");
    NVIC_ENABLE(irq) = bit;
    __asm__ volatile("dsb\nwfi" ::: "memory");
    NVIC_DISABLE(irq) = bit;
    NVIC_UNPEND(irq) = bit;
    __asm__ volatile("dsb\nisb\ncpsie i" ::: "memory");
}

__attribute__((used, noreturn)) void kiln_report_fault(const uint32_t *frame) {
    const int is_saved = frame >= kiln_stack_bottom && frame + FRAME_WORDS <= kiln_stack_top;
#if __ARM_ARCH_ISA_THUMB == 2
    uint32_t cause = SCB_CFSR;
#else
    uint32_t cause = 0; /* Armv6-M does not record one */
#endif
    if (frame < kiln_stack_bottom) cause = CFSR_STACK_OVERFLOW; /* only Armv8-M can tell by itself */
    kiln_rpc_fault(KILN_FAULT_CFSR, cause, is_saved ? frame[FRAME_PC] : 0);
    for (volatile int i = 0; i < LAST_BYTE_TURNS; i++) continue;
    SCB_AIRCR = AIRCR_SYSTEM_RESET;
    for (;;) __asm__ volatile("dsb");
}

/* Every fault comes here. It starts over at the top of the stack, which may have overflowed. */
__attribute__((naked)) void HardFault_Handler(void) {
    __asm__("mov r0, sp\n"
            "ldr r1, =kiln_stack_top\n"
            "mov sp, r1\n"
            "bl kiln_report_fault\n"
            ".ltorg");
}
