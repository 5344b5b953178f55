"""How tensorkiln_add_model finds the core, in projects as people write them."""

import json
import subprocess

import pytest

from tests.support import DIGITS, ROOT, assert_refused, kiln, run

TOOLCHAIN = """
    set(CMAKE_SYSTEM_NAME Generic)
    set(CMAKE_{language}_COMPILER arm-none-eabi-{driver})
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)"""
MAIN = """
    #include "digits.h"
    static digits_arena_t arena;
    int main(void) { return digits_run(&arena); }"""


def configure(folder, text, language="C"):
    """Returns the CPU of each target's bundle, and what CMake warned of."""
    toolchain = TOOLCHAIN.format(language=language, driver="gcc" if language == "C" else "g++")
    head = f"cmake_minimum_required(VERSION 3.20)\n{toolchain}\nproject(app {language})\n"
    (folder / "CMakeLists.txt").write_text(head + text)
    for name in ("main.c", "main.cpp"):
        (folder / name).write_text(MAIN)
    command = ["cmake", "-B", "build", "-G", "Ninja"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    manifests = [json.loads(p.read_text()) for p in folder.glob("build/**/models/*/manifest.json")]
    return {each["name"]: each["cpu"] for each in manifests}, " ".join(done.stderr.split())


def test_flags_from_anywhere(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/CMakeLists.txt").write_text(f"""
        add_library(vendor INTERFACE IMPORTED)
        set_property(TARGET vendor PROPERTY INTERFACE_COMPILE_OPTIONS -march=armv7e-m)
        add_library(imported ../main.c)
        target_link_libraries(imported vendor)
        tensorkiln_add_model(imported "{DIGITS}" NAME imported)
        add_library(later ../main.c)
        tensorkiln_add_model(later "{DIGITS}" NAME later OPTIONS --optimize speed)""")
    cpus, warnings = configure(
        tmp_path,
        f"""
        include("{ROOT}/cmake/tensorkiln.cmake")
        add_subdirectory(sub)
        target_compile_options(later PRIVATE -mcpu=cortex-m23)
        add_library(linked main.c)
        tensorkiln_add_model(linked "{DIGITS}" NAME linked)
        add_library(core INTERFACE)
        add_library(hal INTERFACE)
        target_compile_options(core INTERFACE $<$<COMPILE_LANGUAGE:C>:-mcpu=cortex-m33+nodsp>)
        target_link_libraries(hal INTERFACE $<BUILD_INTERFACE:core> m)
        target_link_libraries(linked PRIVATE hal)
        add_library(unknown main.c)
        tensorkiln_add_model(unknown "{DIGITS}" NAME unknown)""",
    )
    assert cpus == {
        "imported": "cortex-m4",
        "later": "cortex-m23",
        "linked": "cortex-m3",
        "unknown": "generic",
    }
    assert warnings.count("name no core") == warnings.count("the flags of unknown") == 1


@pytest.mark.parametrize(
    "way", [f'include("{ROOT}/cmake/tensorkiln.cmake")', f'add_subdirectory("{ROOT}" kiln)']
)
def test_a_project_of_cxx_alone(tmp_path, way):
    text = f"""
        set(CMAKE_CXX_FLAGS "-mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard -fno-rtti")
        {way}
        add_executable(app main.cpp)
        target_link_options(app PRIVATE --specs=nosys.specs)
        tensorkiln_add_model(app "{DIGITS}")"""
    assert configure(tmp_path, text, "CXX") == ({"digits": "cortex-m4"}, "")
    run("cmake", "--build", "build", cwd=tmp_path)


def test_the_commands_know_the_same_cores(tmp_path):
    assert kiln("cpu", "--flags=-O2 -mcpu=cortex-m85+nomve").stdout == "cortex-m33\n"
    assert_refused(kiln("compile", DIGITS, "--cpu", "esp32s3", "-o", tmp_path), "`generic`")
