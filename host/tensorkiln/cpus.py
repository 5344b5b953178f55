"""The cores that a bundle can be compiled for."""

from dataclasses import dataclass

from tensorkiln.errors import InputError
from tensorkiln.hardware import Hardware


@dataclass(frozen=True)
class Cpu:
    name: str
    family: str  # whose kernels it runs: a folder of kernels/, and a Family in that
    hardware: Hardware  # with flash that never makes it wait, and no limits

    @property
    def has_dsp(self) -> bool:
        return self.hardware.simd_bytes > 0


def _cpu(
    name: str, family: str, registers: int = 13, simd_bytes: int = 0, fpu: bool = False
) -> Cpu:
    return Cpu(name, family, Hardware(registers, simd_bytes, fpu, 4, 0, 0, None, None))


CPUS = {
    cpu.name: cpu
    for cpu in (
        _cpu("cortex-m0plus", "scalar:THUMB1"),
        _cpu("cortex-m3", "scalar:THUMB2"),
        _cpu("cortex-m4", "dsp:DSP", simd_bytes=4, fpu=True),
        _cpu("cortex-m7", "dsp:DSP", simd_bytes=4, fpu=True),
        _cpu("cortex-m33", "dsp:DSP", simd_bytes=4, fpu=True),
        _cpu("cortex-m55", "helium:HELIUM", simd_bytes=16, fpu=True),
        _cpu("rv32imc", "scalar:RV32", registers=28),
        _cpu("generic", "portable:PORTABLE", fpu=True),
    )
}


def find_cpu(name: str) -> Cpu:
    if name not in CPUS:
        raise InputError(f"unknown CPU {name!r}; choose from {', '.join(CPUS)}")
    return CPUS[name]


def can_run(cpu: str, compiled_for: str) -> bool:
    """Only the DSP extension's routines have no twins in C."""
    return find_cpu(cpu).has_dsp or not find_cpu(compiled_for).has_dsp
