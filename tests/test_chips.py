"""What is assumed of a chip, from its core, its board file and the compiler's flags."""

import pytest

import tensorkiln as tk
from tensorkiln.boards import find_board, shipped_boards
from tensorkiln.cpus import CPUS, cpu_for_flags, find_cpu
from tensorkiln.errors import InputError
from tests.support import ROOT


@pytest.mark.parametrize("cpu", sorted(CPUS.keys() - {"generic"}))
def test_each_core_expects_wait_states_behind_a_cache(cpu):
    assert CPUS[cpu].hardware.flash_wait_states > 0 < CPUS[cpu].hardware.cache_bytes


@pytest.mark.parametrize("name", shipped_boards())
def test_a_real_board_has_a_clock_and_an_emulated_one_never_waits(name):
    board = find_board(name)
    if board.is_emulated:
        assert (board.chip.flash_wait_states, board.chip.cache_bytes) == (0, 0)
    else:
        assert board.clock_hz
        assert board.hardware.flash_wait_states is not None


def test_a_board_file_refines_the_default(tmp_path):
    text = (ROOT / "boards/qemu-m4.toml").read_text().partition("[emulator]")[0]
    (tmp_path / "b.toml").write_text(f'{text}[hardware]\ndata_cache_bytes = "shared"')
    expected = tk.Hardware(13, 4, True, 8, 1024, 5, 2**22, 2**22, None, prefetch=True)
    assert find_board(tmp_path / "b.toml").chip == expected


def test_an_unknown_core_is_sent_to_generic():
    with pytest.raises(InputError, match="any other core, `generic`"):
        find_cpu("esp32s3")


@pytest.mark.parametrize(
    ("flags", "cpu"),
    [
        *((f"-O2 -mcpu={name} -mthumb", name) for name in CPUS if name.startswith("cortex")),
        ("-mcpu=cortex-m0", "cortex-m0plus"),
        ("-mcpu=cortex-m0plus.small-multiply", "cortex-m0plus"),
        ("-mcpu=cortex-m3 -mcpu=cortex-m7+nofp", "cortex-m7"),
        ("-mcpu=cortex-m33+nodsp+nofp", "cortex-m3"),
        ("-mcpu=cortex-m55+nodsp", "cortex-m3"),
        ("-mcpu=cortex-m55+nomve", "cortex-m33"),
        ("-mcpu=cortex-m85+nomve.fp", "cortex-m85"),
        ("-mcpu=cortex-m55 -mfloat-abi=soft", "cortex-m33"),
        ("-march=armv6s-m", "cortex-m0plus"),
        ("-march=armv7-m", "cortex-m3"),
        ("-march=armv7e-m+fp", "cortex-m4"),
        ("-march=armv8-m.base", "cortex-m23"),
        ("-march=armv8-m.main+fp", "cortex-m3"),
        ("-mcpu=cortex-m33 -march=armv8-m.main+fp+dsp", "cortex-m33"),
        ("-march=armv8.1-m.main+dsp", "cortex-m33"),
        ("-march=armv8.1-m.main+mve.fp -mfloat-abi=hard", "cortex-m55"),
        ("-march=rv32imac_zicsr -mabi=ilp32", "rv32imc"),
        ("-march=rv32gc", "rv32imc"),
        ("-march=rv32ec", None),
        ("-march=rv64gc", None),
        ("-mcpu=cortex-a53", None),
        ("", None),
    ],
)
def test_the_core_behind_the_flags(flags, cpu):
    assert cpu_for_flags(flags) == CPUS.get(cpu)
