"""The cores that a bundle can be compiled for."""

from dataclasses import dataclass

from tensorkiln.errors import InputError


@dataclass(frozen=True)
class Cpu:
    name: str
    family: str  # whose kernels it runs; see kernels.FAMILIES

    @property
    def has_dsp(self) -> bool:
        return self.family in ("dsp", "helium")


CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("cortex-m0plus", "thumb1"),
        Cpu("cortex-m3", "thumb2"),
        Cpu("cortex-m4", "dsp"),
        Cpu("cortex-m7", "dsp"),
        Cpu("cortex-m33", "dsp"),
        Cpu("cortex-m55", "helium"),
        Cpu("rv32imc", "rv32"),
        Cpu("generic", "portable"),
    )
}


def find_cpu(name: str) -> Cpu:
    if name not in CPUS:
        raise InputError(f"unknown CPU {name!r}; choose from {', '.join(CPUS)}")
    return CPUS[name]


def can_run(cpu: str, compiled_for: str) -> bool:
    """Only the DSP extension's routines have no twins in C."""
    return find_cpu(cpu).has_dsp or not find_cpu(compiled_for).has_dsp
