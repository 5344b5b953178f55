/* The nRF51's UART on the pins KILN_TX_PIN and KILN_RX_PIN, and TIMER0: it has no SysTick. */
#include "kiln_bare_metal.h"

#define CLOCK_HFCLKSTART KILN_REGISTER(0x40000000)
#define CLOCK_HFCLKSTARTED KILN_REGISTER(0x40000100)
#define UART_STARTRX KILN_REGISTER(0x40002000)
#define UART_STARTTX KILN_REGISTER(0x40002008)
#define UART_RXDRDY KILN_REGISTER(0x40002108)
#define UART_TXDRDY KILN_REGISTER(0x4000211C)
#define UART_INTENSET KILN_REGISTER(0x40002304)
#define UART_ENABLE KILN_REGISTER(0x40002500)
#define UART_PSELTXD KILN_REGISTER(0x4000250C)
#define UART_PSELRXD KILN_REGISTER(0x40002514)
#define UART_RXD KILN_REGISTER(0x40002518)
#define UART_TXD KILN_REGISTER(0x4000251C)
#define UART_BAUDRATE KILN_REGISTER(0x40002524)
#define TIMER_START KILN_REGISTER(0x40008000)
#define TIMER_STOP KILN_REGISTER(0x40008004)
#define TIMER_CLEAR KILN_REGISTER(0x4000800C)
#define TIMER_CAPTURE1 KILN_REGISTER(0x40008044)
#define TIMER_COMPARE0 KILN_REGISTER(0x40008140)
#define TIMER_INTENSET KILN_REGISTER(0x40008304)
#define TIMER_BITMODE KILN_REGISTER(0x40008508)
#define TIMER_PRESCALER KILN_REGISTER(0x40008510)
#define TIMER_CC0 KILN_REGISTER(0x40008540)
#define TIMER_CC1 KILN_REGISTER(0x40008544)
#define GPIO_OUTSET KILN_REGISTER(0x50000508)
#define GPIO_PIN_CNF(pin) KILN_REGISTER(0x50000700 + 4 * (pin))

enum { UART_IRQ = 2, TIMER_IRQ = 8, CLOCK_HZ = 16000000, PERIOD = CLOCK_HZ / KILN_PULSE_HZ };
enum { PIN_OUTPUT = 3, PIN_INPUT_PULLED_UP = 3 << 2, UART_ENABLED = 4, TIMER_32_BITS = 3 };
enum { INT_RXDRDY = 1 << 2, INT_COMPARE0 = 1 << 16 };

static uint64_t ticks; /* the 32-bit counter, extended */

void kiln_port_init(void) {
    /* The RC oscillator is too far off for a UART, so wait for the crystal. */
    CLOCK_HFCLKSTARTED = 0;
    CLOCK_HFCLKSTART = 1;
    while (!CLOCK_HFCLKSTARTED) continue;

    GPIO_OUTSET = 1u << KILN_TX_PIN;
    GPIO_PIN_CNF(KILN_TX_PIN) = PIN_OUTPUT;
    GPIO_PIN_CNF(KILN_RX_PIN) = PIN_INPUT_PULLED_UP;
    UART_PSELTXD = KILN_TX_PIN;
    UART_PSELRXD = KILN_RX_PIN;
    UART_BAUDRATE = KILN_NRF_BAUDRATE;
    UART_ENABLE = UART_ENABLED;
    UART_INTENSET = INT_RXDRDY;
    UART_STARTTX = 1;
    UART_STARTRX = 1;

    TIMER_BITMODE = TIMER_32_BITS;
    TIMER_PRESCALER = 0;
    TIMER_INTENSET = INT_COMPARE0;
    /* QEMU delivers nothing until a timer has been set. */
    kiln_port_clock_start();
    kiln_port_clock_stop();
}

uint8_t kiln_port_read(void) {
    while (!UART_RXDRDY) kiln_sleep_until(UART_IRQ);
    UART_RXDRDY = 0; /* before the read, which raises it again if more bytes wait */
    return (uint8_t)UART_RXD;
}

void kiln_port_write(uint8_t byte) {
    UART_TXDRDY = 0;
    UART_TXD = byte;
    while (!UART_TXDRDY) continue;
}

void TIMER0_IRQHandler(void) {
    TIMER_COMPARE0 = 0;
    (void)TIMER_COMPARE0; /* so that the write has landed before the handler returns */
    TIMER_CC0 = (uint32_t)kiln_port_clock() + PERIOD;
    kiln_rpc_pulse();
}

void kiln_port_clock_start(void) {
    ticks = 0;
    TIMER_CLEAR = 1;
    TIMER_CC0 = PERIOD;
    TIMER_COMPARE0 = 0;
    NVIC_UNPEND(TIMER_IRQ) = 1u << TIMER_IRQ;
    NVIC_ENABLE(TIMER_IRQ) = 1u << TIMER_IRQ;
    TIMER_START = 1;
}

void kiln_port_clock_stop(void) {
    NVIC_DISABLE(TIMER_IRQ) = 1u << TIMER_IRQ;
    TIMER_STOP = 1;
}

uint64_t kiln_port_clock(void) {
    NVIC_DISABLE(TIMER_IRQ) = 1u << TIMER_IRQ; /* its handler calls this too */
    __asm__ volatile("dsb\nisb" ::: "memory");
    TIMER_CAPTURE1 = 1;
    const uint64_t now = ticks += TIMER_CC1 - (uint32_t)ticks;
    __asm__ volatile("" ::: "memory");
    NVIC_ENABLE(TIMER_IRQ) = 1u << TIMER_IRQ;
    return now;
}

uint32_t kiln_port_clock_hz(void) { return CLOCK_HZ; }
