"""Labels, the cache, progress, help and the doctor."""

import json
import os
import pty
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from PIL import Image

from tensorkiln.cli.parser import make_parser
from tests.support import DIGITS, KILN, ROOT, assert_refused, kiln

LABELS = DIGITS.with_name("labels.txt")
RUN = ["run", DIGITS, "--board", "qemu-m4"]


@pytest.fixture
def fresh(tmp_path):
    return os.environ | {"TENSORKILN_CACHE": str(tmp_path / "cache")}


def test_a_folder_of_images_gets_named_classes(tmp_path):
    held_out = np.load(DIGITS.with_name("held_out.npz"))
    for image, digit in zip(held_out["images"][:4], held_out["labels"], strict=False):
        Image.fromarray(np.uint8(255 * image[..., 0])).save(tmp_path / f"{digit}.png")
    arguments = [*RUN, "--input", tmp_path, "--scale", "1/255", "--labels", LABELS, "--top", "2"]
    names, lines = LABELS.read_text().split(), kiln(*arguments).stdout.splitlines()[1:-1]
    assert [line.split()[:2] for line in lines] == [
        [f"{digit}.png:", names[digit]] for digit in sorted(set(held_out["labels"][:4]))
    ]
    best, second = json.loads(kiln(*arguments, "--json").stdout)["outputs"][0]["top"][0]
    assert best["score"] > 0.5 > second["score"]
    (tmp_path / "l.txt").write_text("class\n" + LABELS.read_text())
    assert_refused(kiln(*RUN, "--labels", tmp_path / "l.txt"), "has 11 labels", "scores has 10")


def test_a_second_run_builds_nothing_and_imports_no_tvm(tmp_path):
    first = kiln(*RUN, "--json")
    for tool in ("cmake", "ninja"):
        (tmp_path / tool).symlink_to(shutil.which("false"))
    settings = {"PYTHONPROFILEIMPORTTIME": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    second = kiln(*RUN, "--json", env=os.environ | settings)
    assert json.loads(second.stdout)["outputs"] == json.loads(first.stdout)["outputs"]
    imported = {line.rpartition("|")[2].strip() for line in second.stderr.splitlines()}
    assert "serial" in imported
    assert not imported & {"tvm", "onnx", "PIL"}


def test_the_cache_survives_a_kill_and_parallel_use_and_can_be_cleared(tmp_path, fresh):
    command, cache = [*KILN, *map(str, RUN)], tmp_path / "cache"
    with subprocess.Popen(command, env=fresh, start_new_session=True) as victim:
        while victim.poll() is None and not list(cache.glob("projects/*/main.c")):
            time.sleep(0.01)
        os.killpg(victim.pid, signal.SIGKILL)
    assert not list(cache.glob("projects/*.done"))
    rivals = [subprocess.Popen(command, env=fresh, stdout=subprocess.PIPE) for _ in range(3)]
    (printed,) = {rival.communicate()[0] for rival in rivals}
    assert b"scores int8" in printed

    (cache / "projects/mine").mkdir()
    assert json.loads(kiln("cache", "--json", env=fresh).stdout)["bytes"] > 0
    assert json.loads(kiln("cache", "--clear", "--json", env=fresh).stdout)["bytes"] == 0
    assert (cache / "projects/mine").is_dir()


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(tmp_path, fresh):
    arguments = ["compile", DIGITS, "-o", tmp_path / "b", "--cpu"]
    assert kiln(*arguments, "generic", env=fresh).stderr == ""
    ours, terminal = pty.openpty()
    subprocess.run([*KILN, *arguments, "cortex-m4"], env=fresh, stderr=terminal, check=True)
    assert b"Compiling digits for cortex-m4" in os.read(ours, 4096)


def test_each_commands_example_is_one_that_it_takes():
    parser = make_parser()
    commands = parser._subparsers._group_actions[0].choices
    assert {"doctor", "profile", "tune"} < commands.keys()
    for name, command in commands.items():
        program, *example = command.format_help().partition("example:\n")[2].split()
        assert (program, example[0]) == ("kiln", name)
        parser.parse_args(example)


def test_the_doctor_gives_the_fix_for_each_gap(tmp_path):
    def boards(**settings):
        done = kiln("doctor", "--json", env=os.environ | settings, cwd=ROOT)
        return {board["name"]: board for board in json.loads(done.stdout)["boards"]}

    assert boards()["qemu-m4"]["usable"]
    for tool in ("cc", "as", "arm-none-eabi-gcc"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    found = boards(PATH=str(tmp_path))
    assert found["host"]["usable"]
    assert found["qemu-m4"]["fix"] == "apt install qemu-system-arm"
    assert "gcc-riscv64-unknown-elf" in found["qemu-rv32"]["fix"]


def test_the_doctor_judges_one_board(tmp_path):
    assert kiln("doctor", "--board", "stm32l4r5").returncode == 0
    for tool in ("arm-none-eabi-gcc", "qemu-system-arm"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    settings = {"env": os.environ | {"PATH": str(tmp_path), "ZEPHYR_BASE": ""}, "cwd": tmp_path}
    assert kiln("doctor", "--board", "qemu-m4", **settings).returncode == 0
    for board, gap in {"stm32l4r5": "needs openocd", "nrf52840dk": "needs Zephyr"}.items():
        done = kiln("doctor", "--board", board, **settings)
        assert (done.returncode, gap in done.stdout) == (1, True)
    assert kiln("doctor", "--board", "no-such-board", **settings).returncode == 2
