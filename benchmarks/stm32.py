"""Three STM32 chips: what their start-up code waits for, and how it sets up their flash."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

FLASH = range(0x0800_0000, 0x0820_0000)


class Settings(NamedTuple):
    latency: int  # in wait states
    prefetch: bool
    code_cache: bool
    data_cache: bool
    direct_mapped: bool = False
    single_bank: bool = False

    def __str__(self) -> str:
        remarks = {
            f"latency {self.latency}": True,
            "prefetch": self.prefetch,
            "code not cached": not self.code_cache,
            "data not cached": not self.data_cache,
            "direct-mapped": self.direct_mapped,
            "one bank": self.single_bank,
        }
        return ", ".join(remark for remark, holds in remarks.items() if holds)


class Echo(NamedTuple):
    """Status bits that report at once what the control bits asked for."""

    status: int
    status_bit: int
    control: int
    control_bit: int
    width: int = 1


def _ready(register: int, bits: Mapping[int, int]) -> list[Echo]:
    return [Echo(register, ready, register, enable) for enable, ready in bits.items()]


@dataclass(frozen=True, eq=False)
class Chip:
    name: str
    cpu: str
    rams: list[range]
    uarts: Mapping[int, int]  # the interrupt of each, by its address
    echoes: list[Echo]
    at_reset: Mapping[int, int]
    constant: Mapping[int, int]  # registers that read the same whatever is written
    settings: Callable[[Mapping[int, int]], Settings]  # from the registers
    usual_latency: int  # at the full clock
    slow_rams: Mapping[range, int] = field(default_factory=dict)  # the cycles that a miss costs


def _kilobytes(start: int, size: int) -> range:
    return range(start, start + size * 1024)


def _l4_settings(registers: Mapping[int, int]) -> Settings:
    acr = registers[_L4_ACR]
    return Settings(_bits(acr, 0, 4), _is_set(acr, 8), _is_set(acr, 9), _is_set(acr, 10))


def _u5_settings(registers: Mapping[int, int]) -> Settings:
    acr, cache = registers[_U5_ACR], registers[_U5_ICACHE]
    is_on, has_two_ways = _is_set(cache, 0), _is_set(cache, 2)
    return Settings(_bits(acr, 0, 4), _is_set(acr, 8), is_on, is_on, not has_two_ways)


def _h7_settings(registers: Mapping[int, int]) -> Settings:
    acr, ccr = registers[_H7_ACR], registers[_CCR]
    return Settings(_bits(acr, 0, 4), False, _is_set(ccr, 17), _is_set(ccr, 16))


_HSE_AND_PLLS = {16: 17, 24: 25, 26: 27, 28: 29}
_USB_IDLE = 1 << 31

_L4_RCC, _L4_PWR, _L4_ACR = 0x4002_1000, 0x4000_7000, 0x4002_2000
_STM32L4R5 = Chip(
    "stm32l4r5",
    "cortex-m4",
    rams=[_kilobytes(0x1000_0000, 64), _kilobytes(0x2000_0000, 640)],
    uarts={0x4001_3800: 37, 0x4000_4400: 38, 0x4000_4800: 39, 0x4000_8000: 70},
    echoes=[
        *_ready(_L4_RCC, {0: 1, 8: 10, **_HSE_AND_PLLS}),
        *(Echo(_L4_RCC + slow, 1, _L4_RCC + slow, 0) for slow in (0x90, 0x94, 0x98)),
        Echo(_L4_RCC + 0x08, 2, _L4_RCC + 0x08, 0, width=2),  # the clock switch
    ],
    at_reset={_L4_RCC: 0x63, _L4_RCC + 0x94: 0x600, _L4_PWR: 0x200, _L4_ACR: 0x600},
    # On the NUCLEO-L4R5ZI-P, a pin of port G says that the external regulator's power is good.
    constant={0x5000_0010: _USB_IDLE, 0x4800_1810: 0xFFFF},
    settings=_l4_settings,
    usual_latency=5,
)

_U5_RCC, _U5_PWR, _U5_ACR, _U5_ICACHE = 0x4602_0C00, 0x4602_0800, 0x4002_2000, 0x4003_0400
_STM32U575 = Chip(
    "stm32u575",
    "cortex-m33",
    rams=[_kilobytes(0x2000_0000, 768), _kilobytes(0x2800_0000, 16)],
    uarts={0x4001_3800: 61, 0x4000_4400: 62, 0x4000_4800: 63, 0x4600_2400: 66},
    echoes=[
        *_ready(_U5_RCC, {0: 2, 4: 5, 8: 10, 12: 13, 14: 15, **_HSE_AND_PLLS}),
        *_ready(_U5_RCC + 0xF0, {0: 1, 7: 11, 26: 27}),
        Echo(_U5_RCC + 0x1C, 2, _U5_RCC + 0x1C, 0, width=2),  # the clock switch
        *_ready(_U5_PWR + 0x0C, {18: 14}),  # the booster
        Echo(_U5_PWR + 0x3C, 16, _U5_PWR + 0x0C, 16, width=2),  # the voltage scale
        Echo(_U5_PWR + 0x3C, 1, _U5_PWR + 0x08, 1),  # the regulator
    ],
    at_reset={
        _U5_RCC: 0x35,
        _U5_RCC + 0x08: 0x4400_0000,
        _U5_RCC + 0xF4: 0x4400,
        _U5_PWR + 0x0C: 0x8000,
        _U5_PWR + 0x3C: 0x8000,
        _U5_ICACHE: 0x4,
    },
    constant={0x4204_0010: _USB_IDLE},
    settings=_u5_settings,
    usual_latency=4,
)

_H7_RCC, _H7_PWR, _H7_ACR = 0x5802_4400, 0x5802_4800, 0x5200_2000
_AXI_SRAM = _kilobytes(0x2400_0000, 1024)
_STM32H7A3 = Chip(
    "stm32h7a3",
    "cortex-m7",
    rams=[
        _kilobytes(0, 64),
        _kilobytes(0x2000_0000, 128),
        _AXI_SRAM,
        _kilobytes(0x3000_0000, 128),
        _kilobytes(0x3800_0000, 32),
    ],
    uarts={0x4001_1000: 37, 0x4000_4400: 38, 0x4000_4800: 39, 0x5800_0C00: 142},
    echoes=[
        *_ready(_H7_RCC, {0: 2, 7: 8, 12: 13, **_HSE_AND_PLLS}),
        *(Echo(_H7_RCC + slow, 1, _H7_RCC + slow, 0) for slow in (0x70, 0x74)),
        Echo(_H7_RCC + 0x10, 3, _H7_RCC + 0x10, 0, width=3),  # the clock switch
        Echo(_H7_PWR + 0x04, 14, _H7_PWR + 0x18, 14, width=2),  # the voltage scale
    ],
    at_reset={
        _H7_RCC: 0x25,
        _H7_PWR + 0x04: 0x2000,
        _H7_PWR + 0x0C: 0x6,
        _H7_PWR + 0x18: 0x2000,
        _H7_ACR: 0x13,
    },
    constant={0x4004_0010: _USB_IDLE},
    settings=_h7_settings,
    usual_latency=6,
    slow_rams={_AXI_SRAM: 5},
)

CHIPS = {chip.name: chip for chip in (_STM32L4R5, _STM32U575, _STM32H7A3)}

_SYSTICK_CONTROL, _VTOR, _CCR = 0xE000_E010, 0xE000_ED08, 0xE000_ED14
_SYSTICK, _FIRST_INTERRUPT = 15, 16
_UART_ISR, _UART_RDR, _UART_TDR = 0x1C, 0x24, 0x28
_UART_READY = 0x60_00C0  # both directions are enabled, and all has been sent
_UART_RXNE = 0x20  # in ISR, and its interrupt's enable in CR1


class Peripherals:
    """Registers are plain memory, but for the chip's status bits and its UARTs."""

    def __init__(self, chip: Chip, send: Callable[[int], None]) -> None:
        self.registers = defaultdict(int, chip.at_reset)
        self.received = bytearray()
        self._chip, self._send = chip, send
        self._console = 0  # the UART that last sent

    @property
    def vector_table(self) -> int:
        return self.registers[_VTOR] or FLASH.start

    def pending_exceptions(self) -> Iterator[int]:
        if self.registers[_SYSTICK_CONTROL] & 3 == 3:
            yield _SYSTICK
        if self.received and self.registers[self._console] & _UART_RXNE:
            yield _FIRST_INTERRUPT + self._chip.uarts[self._console]

    def read(self, address: int, size: int) -> int:
        return _bits(self._read_word(address & ~3), address % 4 * 8, size * 8)

    def write(self, address: int, size: int, value: int) -> None:
        if address - _UART_TDR in self._chip.uarts:
            self._console = address - _UART_TDR
            self._send(value & 0xFF)
        word = address & ~3
        self.registers[word] = _with_bits(self.registers[word], address % 4 * 8, size * 8, value)

    def _read_word(self, address: int) -> int:
        if address - _UART_ISR in self._chip.uarts:
            return _UART_READY | (_UART_RXNE if self.received else 0)
        if address - _UART_RDR == self._console and self.received:
            return self.received.pop(0)
        word = self._chip.constant.get(address, self.registers[address])
        for echo in self._chip.echoes:
            if echo.status == address:
                asked = _bits(self.registers[echo.control], echo.control_bit, echo.width)
                word = _with_bits(word, echo.status_bit, echo.width, asked)
        return word


def _bits(word: int, first: int, width: int) -> int:
    return word >> first & (1 << width) - 1


def _is_set(word: int, bit: int) -> bool:
    return bool(_bits(word, bit, 1))


def _with_bits(word: int, first: int, width: int, value: int) -> int:
    return word ^ (_bits(word, first, width) ^ _bits(value, 0, width)) << first
