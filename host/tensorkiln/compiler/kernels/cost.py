"""One model of the chip, by which every candidate is ranked. Its figures are rough cycles."""

from tensorkiln.hardware import Hardware

CALL_CYCLES = 30
TURN_CYCLES = 4  # to count and to branch
_SOFT_FLOAT_CYCLES = 40
_FUNCTION_CYCLES = 12


def operation_cycles(hardware: Hardware, dtype: str) -> int:
    """For one sum or product."""
    is_emulated = dtype == "float64" or (dtype == "float32" and not hardware.fpu)
    return _SOFT_FLOAT_CYCLES if is_emulated else 1 + (dtype == "int64")


def loop_cycles(
    hardware: Hardware, turns: float, operations: float, dtype: str = "int32", calls: int = 0
) -> float:
    """For a loop in C that reads one element in each turn."""
    arithmetic = operations * operation_cycles(hardware, dtype) + calls * _FUNCTION_CYCLES
    return turns * (TURN_CYCLES + arithmetic)


def copy_cycles(hardware: Hardware, nbytes: float) -> float:
    return nbytes * 4 / max(hardware.simd_bytes, 4)


def code_waits(hardware: Hardware, loop_bytes: float, instructions: float) -> float:
    """For so many instructions of four bytes, in a loop that runs again and again."""
    return hardware.flash_cycles(4 * instructions) if loop_bytes > hardware.cache_bytes else 0


def cached_constants(hardware: Hardware) -> float:
    """How many bytes of them stay in the cache while a loop runs."""
    return hardware.data_cache_bytes or hardware.cache_bytes / 2


def data_waits(hardware: Hardware, nbytes: float, reads: float) -> float:
    """For reading so many constants from first to last, `reads` times over."""
    return hardware.flash_cycles(nbytes) * (1 if nbytes <= cached_constants(hardware) else reads)


def bus_waits(hardware: Hardware, cycles: float) -> float:
    """For a loop that reads both flash and RAM. Such loads do not overlap, even from a cache."""
    return cycles * 0.06 if hardware.flash_wait_states and hardware.data_cache_bytes else 0
