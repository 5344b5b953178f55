"""Models as C arrays, in the forms that tools and people write them."""

import pytest

import tensorkiln as tk
from tensorkiln.errors import ModelError
from tensorkiln.model_file import ModelFile
from tests.support import DIGITS

DATA = DIGITS.read_bytes()


def listed(data, spell="0x{:02x}".format):
    rows = (", ".join(map(spell, data[at : at + 12])) for at in range(0, len(data), 12))
    return ",\n  ".join(rows)


XXD = f"unsigned char m_tflite[] = {{\n  {listed(DATA)}\n}};\nunsigned int m_len = {len(DATA)};\n"
SOURCES = {
    "xxd.h": XXD.encode(),
    "windows.cpp": f"// Modèle\n{XXD}".replace("\n", "\r\n").encode("utf-16"),
    "micro.cc": f"""/* See http://example.com: old[] = {{1, 2}}; */
#include "model.h"
const char *labels[] = {{"//", "}}"}};
const int sizes[2] = {{640, 480}};
alignas(16) const unsigned char g_model[kSize + 0] DATA_ALIGN_ATTRIBUTE = {{ // it's here
{listed(DATA, "{:#X}U".format)}, /* the end */
}};""".encode(),
    "signed.c": b"const char m[] __attribute__((aligned(8))) = {%s};"
    % listed(DATA, lambda byte: str(byte - 256 * (byte > 127))).encode(),
    "braces.hpp": f"constexpr uint8_t m[]{{{listed(DATA, '0{:o}'.format)}}};".encode(),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_c_array_is_the_model(tmp_path, name):
    (tmp_path / name).write_bytes(SOURCES[name])
    assert ModelFile.read(tmp_path / name).data == DATA


def test_a_c_array_compiles_to_the_same_bundle(tmp_path):
    (tmp_path / "digits.cc").write_text(XXD)
    assert tk.compile(tmp_path / "digits.cc").files() == tk.compile(DIGITS).files()


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("extern const unsigned char g_model[];", "give the file that defines it"),
        (XXD[:900], "no whole array"),
        (XXD.replace("0x54, ", "0x54, 0x100, ", 1), "no whole array"),
        (f"{XXD}char other[] = {{{listed(DATA[:99])}}};", r"several models \(m_tflite, other\)"),
    ],
    ids=["declared", "cut short", "not bytes", "two"],
)
def test_source_without_exactly_one_model(tmp_path, text, phrase):
    (tmp_path / "m.h").write_text(text)
    with pytest.raises(ModelError, match=phrase):
        ModelFile.read(tmp_path / "m.h")
