// The least that passes for an MLPerf Tiny image on an STM32L4R5. Its inference is a loop.

#define REGISTER(address) (*(volatile unsigned *)(address))
#define FLASH_ACR REGISTER(0x40022000)
#define RCC_CR REGISTER(0x40021000)
#define NVIC_ISER2 REGISTER(0xe000e108)
#define UART_CR1 REGISTER(0x40008000)
#define UART_ISR REGISTER(0x4000801c)
#define UART_RDR REGISTER(0x40008024)
#define UART_TDR REGISTER(0x40008028)
#define RXNE 0x20

static void print(const char *text) {
    while (*text) UART_TDR = *text++;
}

static void receive(void) {
    if (UART_RDR != '%') return;
    print("m-warmup-start-0\r\nm-warmup-done\r\nm-infer-start-1\r\nm-lap-us-0\r\n");
    unsigned turns = TURNS, *weights = (unsigned *)0x08010000;
    __asm__ volatile(".balign 16\n1:" BODY "\nsubs %0, #1\nbne 1b"
                     : "+l"(turns), "+l"(weights)
                     :
                     : "r3", "cc");
    print("m-lap-us-1\r\nm-infer-done\r\nm-ready\r\n");
}

void reset(void) {
    FLASH_ACR = ACR;
    RCC_CR |= 1 << 24;
    while (!(RCC_CR & 1 << 25)) {
    }
    UART_CR1 = BY_INTERRUPT ? RXNE : 0;
    NVIC_ISER2 = BY_INTERRUPT << (70 - 64);
    print("m-lap-us-0\r\nm-init-done\r\nm-ready\r\n");
    for (;;) {
        if (!BY_INTERRUPT && UART_ISR & RXNE) receive();
    }
}

__attribute__((used, section(".vectors"))) static void *const vectors[] = {
    (void *)0x20001000, reset, [16 + 70] = receive};
