/* What bare-metal ports share with each other and with the project's start-up code. */
#ifndef KILN_BARE_METAL_H
#define KILN_BARE_METAL_H

#include "kiln_port.h"

#define KILN_REGISTER(address) (*(volatile uint32_t *)(uintptr_t)(address))

/* The start-up code fills the stack with this. The symbols come from the linker script. */
#define KILN_STACK_PAINT 0x5AFEC0DEu
extern uint32_t kiln_stack_bottom[], kiln_stack_top[];

/* ---- Cortex-M ---- */

#define NVIC_ENABLE(irq) KILN_REGISTER(0xE000E100 + (irq) / 32 * 4)
#define NVIC_DISABLE(irq) KILN_REGISTER(0xE000E180 + (irq) / 32 * 4)
#define NVIC_UNPEND(irq) KILN_REGISTER(0xE000E280 + (irq) / 32 * 4)

/* Sleeps until `irq` is pending, or returns early. The interrupt needs no handler. */
void kiln_sleep_until(unsigned irq);

/* ---- Nordic ---- */

/* A fraction of 16 MHz in units of 2^-32, of which the top 20 bits count. */
#define KILN_NRF_BAUDRATE (uint32_t)((((uint64_t)KILN_BAUD << 20) + 8000000) / 16000000 << 12)

#endif
