import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.compiler.codegen.literals import array_rows, c_type
from tensorkiln.errors import UnsupportedError
from tests.support import STRICT, run

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
STORED_AS_BITS = ["float16", "bfloat16", *(n for n in dir(ml_dtypes) if n.startswith("float8_"))]
COMPILERS = {
    "host": (["gcc"], "<"),
    "clang": (["clang"], "<"),
    "arm": (["arm-none-eabi-gcc"], "<"),
    "big-endian arm": (["arm-none-eabi-gcc", "-mbig-endian"], ">"),
}


def samples(dtype, random):
    """A scalar, an empty array, and random bits together with the type's extremes."""
    dtype = np.dtype(dtype)
    values = np.frombuffer(random.bytes(dtype.itemsize * int(random.integers(1, 70))), dtype)
    if dtype.kind == "b":
        values = values.view(np.uint8) > 127
    elif dtype.name in INTEGERS:
        limits = np.iinfo(dtype)
        powers = [sign * 2**bits for bits in (15, 16, 31, 32) for sign in (1, -1)]
        edges = [limits.min, limits.min + 1, 0, limits.max, *powers, *(n - 1 for n in powers)]
        edges = [n for n in edges if limits.min <= n <= limits.max]
        values = np.append(values, np.array(edges, dtype))
    elif dtype.name in ("float32", "float64"):
        info = np.finfo(dtype)
        edges = np.array([0, np.inf, np.nan, info.smallest_subnormal, info.tiny, info.max], dtype)
        values = np.concatenate([values[~np.isnan(values)], edges, -edges])
    return [values[0].reshape(()), values[:0], values]


@pytest.mark.parametrize("compiler", COMPILERS)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32 - 1))
def test_compiled_bytes_equal_the_array(tmp_path_factory, compiler, seed):
    from elftools.elf.elffile import ELFFile

    folder, random = tmp_path_factory.mktemp("literals"), np.random.default_rng(seed)
    dtypes = ["bool", *INTEGERS, "float32", "float64", *STORED_AS_BITS]
    arrays = [array for dtype in dtypes for array in samples(dtype, random)]
    source = "#include <math.h>\n#include <stdbool.h>\n#include <stdint.h>\n" + "".join(
        f"const {c_type(array.dtype.name)} a{index}[] = {{\n{array_rows(array)}\n}};\n"
        for index, array in enumerate(arrays)
    )
    Path(folder, "a.c").write_text(source)
    command, order = COMPILERS[compiler]
    run(*command, *STRICT, "-pedantic", "-fdata-sections", "-c", "a.c", cwd=folder)
    with Path(folder, "a.o").open("rb") as stream:
        elf = ELFFile(stream)
        for index, array in enumerate(arrays):
            bits = array.reshape(-1).view(f"u{array.itemsize}").astype(f"{order}u{array.itemsize}")
            expected = bits.tobytes() or bytes(array.itemsize)
            assert elf.get_section_by_name(f".rodata.a{index}").data() == expected, array.dtype


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, "float32", "float64", "bfloat16"])
def test_rows_hold_a_power_of_two_within_80_columns(dtype):
    values = np.tile(samples(dtype, np.random.default_rng(1))[-1], 40)
    *rows, _ = array_rows(values).splitlines()
    (count,) = {row.count(",") for row in rows}
    assert count.bit_count() == 1
    assert 40 < max(map(len, rows)) <= 80
    assert all(re.match(r"\s*[-+]?(0x|INFINITY|NAN)", cell) for cell in rows[0].split(",")[:-1])


def test_spelling():
    assert array_rows(np.array([-128, 0, 127], np.int8)) == "    -0x80, +0x00, +0x7f,"
    assert array_rows(np.array([-(2**31), 1], ">i4")) == "    -0x7fffffff-1, +0x00000001,"
    assert array_rows(np.array([-0.0, 1.5], np.float32)).split() == ["-0x0p+0f,", "0x1.8p+0f,"]


@pytest.mark.parametrize("dtype", ["int8x16", "float32x4", "float8_e4m3fnx2"])
def test_vector_lanes_are_refused(dtype):
    with pytest.raises(UnsupportedError, match="vector lanes"):
        c_type(dtype)
