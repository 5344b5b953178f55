"""A bundle's folder in a user's repository, and the docs' recipes for building it."""

import json
import os
import shutil
import sysconfig

import pytest

import tensorkiln as tk
from tensorkiln.errors import OutputError
from tests.support import DIGITS, kiln, run
from tests.support.pages import blocks

FLOAT = DIGITS.with_name("digits_float.tflite")
MAIN = """#include "digits.h"
static digits_arena_t arena;
int main(void) { digits_init(&arena); return digits_run(&arena); }
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    shutil.copy(DIGITS, tmp_path)
    (tmp_path / "main.c").write_text(MAIN)
    return tmp_path


@pytest.mark.filterwarnings("error")
def test_line_endings_that_git_has_changed_are_no_edit(tmp_path):
    tk.compile(DIGITS, output=tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    tk.Bundle.open(tmp_path)
    tk.compile(DIGITS, output=tmp_path)
    assert b"\r\n" in (tmp_path / "digits.c").read_bytes(), "as git left it"
    assert (
        tk.compile(FLOAT, name="digits", output=tmp_path).files()
        == tk.compile(FLOAT, name="digits").files()
    )


def test_force_overwrites_an_edit_even_after_a_bad_merge(tmp_path):
    original = tk.compile(DIGITS, output=tmp_path).files()
    (tmp_path / "digits.c").write_text("mine")
    with pytest.raises(OutputError, match="--force"):
        tk.compile(DIGITS, output=tmp_path)
    (tmp_path / ".kiln-files.json").write_text("<<<<<<< HEAD")
    assert kiln("compile", DIGITS, "--cpu", "generic", "-o", tmp_path, "--force").returncode == 0
    assert tk.Bundle.open(tmp_path).files() == original


def test_two_models_share_a_folder(tmp_path):
    first, last = (tk.compile(model, output=tmp_path) for model in (DIGITS, FLOAT))
    for name, bundle in {"": last, "digits.": first, "digits_float.": last}.items():
        assert json.loads((tmp_path / f"{name}manifest.json").read_text()) == bundle.manifest
    assert tk.load(tmp_path).inputs[0].dtype == "float32"
    assert tk.load(tmp_path / "digits.manifest.json").inputs[0].dtype == "int8"
    assert first.files() == tk.compile(DIGITS).files()


def test_the_make_recipe_runs_once_for_each_change(project):
    """With the flags of an IDE's debug build."""
    (project / "Makefile").write_text(*blocks("docs/bundle.md", "make"))
    flags = "-mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard -std=gnu11 -O0 -g3"
    make = ["make", "CC=arm-none-eabi-gcc", f"CFLAGS={flags}", "LDFLAGS=--specs=nosys.specs"]
    assert b"kiln compile" in run(*make, cwd=project)
    for path in project.glob("digits/*"):
        os.utime(path, (1, 1))  # as if the model had been saved again, unchanged
    assert b"kiln compile" in run(*make, cwd=project)
    run(*make, "--question", cwd=project)


def test_the_cmake_recipe(project):
    (project / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.20)
        project(app C)
        include("{kiln("cmake-module").stdout.strip()}")
        add_executable(app main.c)
        {blocks("docs/bundle.md", "cmake")[0]}""")
    run("cmake", "-B", "build", "-G", "Ninja", cwd=project)
    run("cmake", "--build", "build", cwd=project)
    run(project / "build/app")
