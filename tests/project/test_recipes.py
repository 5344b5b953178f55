"""The recipes of docs/packages.md, as they stand there."""

import os
import re
import shutil

import pytest

from tensorkiln.meter.rig import RIGS
from tests.support import DIGITS, ROOT, run
from tests.support.pages import blocks

PAGE = ROOT / "docs/packages.md"


@pytest.fixture
def app(tmp_path):
    shutil.copy(DIGITS, tmp_path)
    main = (ROOT / "examples/bare_metal_app/main.c").read_text()
    (tmp_path / "main.c").write_text(main.partition("/* The least that")[0])
    return tmp_path


def test_the_pre_build_step_of_an_ide(app):
    (app / "Debug").mkdir()
    run("sh", "-c", re.search(r"```text\n(.*)", PAGE.read_text())[1], cwd=app / "Debug")
    sources = [app / "main.c", *app.glob("Core/**/*.c")]
    flags = ["-O2", "-I../Core/digits", "--specs=nosys.specs"]
    run(*RIGS["cortex-m4"].compiler, *flags, *sources, cwd=app / "Debug")


@pytest.mark.skipif(not os.environ.get("PICO_SDK_PATH"), reason="set PICO_SDK_PATH")
@pytest.mark.parametrize(("board", "cpu"), [("pico", "cortex-m0plus"), ("pico2", "cortex-m33")])
def test_the_pico_sdk(app, board, cpu):
    (app / "CMakeLists.txt").write_text(*blocks(PAGE, "cmake"))
    settings = [f"-DPICO_BOARD={board}", "-DPICO_NO_PICOTOOL=1"]
    assert f"for {cpu}\n" in run("cmake", "-B", "build", "-G", "Ninja", *settings, cwd=app).decode()
    run("cmake", "--build", "build", cwd=app)
