"""An ordinary Zephyr application around the bundle and the server, built with west."""

import re
import shutil
from pathlib import Path

from tensorkiln.boards import Board, Zephyr, shipped_boards
from tensorkiln.errors import BoardError, BuildError, KilnError, MissingToolError
from tensorkiln.project import fit
from tensorkiln.project.application import Application
from tensorkiln.project.project import Project
from tensorkiln.project.stack import CallGraph
from tensorkiln.project.workspace import Toolchain, Workspace
from tensorkiln.support import resources
from tensorkiln.support.arithmetic import round_up
from tensorkiln.support.cache import cached, digest, product_digest
from tensorkiln.support.folders import Files, read_files, write_folder
from tensorkiln.support.templating import render
from tensorkiln.support.tools import locate

USB_VENDOR, USB_PRODUCT = 0x2FE3, 0x0004  # Zephyr's ids for a serial port, for development only
# Interrupts have a stack of their own, but save registers on the thread's.
_SERVER_STACK, _MORE_FOR_FUNCTIONS = 640, 2048
_USUAL_MODEL_STACK = 384  # reserved on trust, so that one build is mostly enough


def survey_cpu(board: Board) -> str:
    """Asks Zephyr's own configuration which kernels suit the board."""
    workspace = Workspace.find()

    def make(folder: Path) -> None:
        files = {"CMakeLists.txt": render("zephyr/survey.cmake"), "prj.conf": b"", "empty.c": b""}
        write_folder(folder, files | {"tensorkiln.cmake": resources.CMAKE_MODULE.read_bytes()})
        try:
            _west_build(workspace, board, folder, "--cmake-only", is_riscv=False)
        except (BuildError, MissingToolError) as error:
            # Without an SDK, only trying tells which of the GNU toolchains the board needs.
            is_arm = re.search(r"^CONFIG_ARM=y", _configuration(folder), re.M)
            if is_arm or not locate("riscv64-unknown-elf-gcc"):
                raise fit.gist(error) from None
            _west_build(workspace, board, folder, "--cmake-only", is_riscv=True)
        shutil.rmtree(folder / "build")

    key = digest(product_digest(), board.zephyr, workspace.identity)
    return (cached("surveys", key, make, f"Asking Zephyr about {board.name}") / "cpu").read_text()


def build_zephyr(application: Application, target: Zephyr) -> Project:
    workspace, board, bundle = Workspace.find(), application.board, application.bundle
    toolchain = Toolchain.find(board.is_riscv)
    build_id = application.build_id(workspace.version, toolchain.version, toolchain.definitions)
    uses_float = bundle.manifest["uses_float"] or any(
        re.search(rb"\b(float|double)\b", source) for source in application.functions.values()
    )
    others = _SERVER_STACK + (_MORE_FOR_FUNCTIONS if application.functions else 0)
    context = bundle.manifest | {
        "cflags": application.cflags,
        "board": board,
        "sources": application.sources,
        "usb": target.usb,
        "usb_product": USB_PRODUCT,
        "uses_float": uses_float,
        "version": workspace.version,
        "zephyr_board": target.board_in(workspace.version),
    }

    def build(folder: Path, stack_bytes: int) -> tuple[Files, int]:
        """Returns the project's files, and the bound on the model's stack."""
        names = ("CMakeLists.txt", "Kconfig", "prj.conf", "app.overlay")
        files = application.files(build_id, ["zephyr.c"])
        files |= {n: render(f"zephyr/{n}", stack_bytes=stack_bytes, **context) for n in names}
        write_folder(folder, files)
        try:
            _west_build(workspace, board, folder, is_riscv=board.is_riscv)
        except BuildError as error:
            raise fit.explain(error, bundle, board) from None
        cache = (folder / "build/CMakeCache.txt").read_text()
        (objdump,) = re.findall(r"^CMAKE_OBJDUMP:\w+=(.*)", cache, re.M)
        usage_files = (folder / "build/CMakeFiles").rglob("*.su")
        graph = CallGraph(folder / "build/zephyr/zephyr.elf", objdump, usage_files)
        return files, graph.depth(f"{bundle.name}_run")

    def make(folder: Path) -> None:
        files, bound = build(folder, others + (reserved := _USUAL_MODEL_STACK))
        if bound > reserved:
            files, bound = build(folder, others + (reserved := round_up(bound, 16)))
        built, images = folder / "build/zephyr", []
        for kind in ("elf", "hex", "bin", "uf2", "map"):
            if (built / f"zephyr.{kind}").exists():
                images.append(f"firmware.{kind}")
                shutil.copy(built / f"zephyr.{kind}", folder / images[-1])
        config = dict(re.findall(r"^CONFIG_(\w+)=(.*)$", _configuration(folder), re.M))
        flash, ram = (int(config.get(f"{name}_SIZE", 0)) * 1024 for name in ("FLASH", "SRAM"))
        usage = fit.measure(
            folder / "firmware.elf", flash or None, ram or None, (bound, others + reserved)
        )
        Project(
            folder, build_id, board, usage, sorted([*files, *images]), workspace.release
        ).record()

    key = digest(build_id, workspace.identity)
    return Project.open(cached("projects", key, make, f"Building Zephyr for {board.name}"))


def build_folder(project: Project) -> Path:
    """What `west flash` needs. It cannot move, so a saved project's is in the cache."""
    workspace = Workspace.find()

    def make(folder: Path) -> None:
        write_folder(folder, read_files(project.path, project.files))
        _west_build(workspace, project.board, folder, is_riscv=project.board.is_riscv)
        project.save(folder)

    return cached("projects", digest(project.build_id, workspace.identity), make) / "build"


def _configuration(folder: Path) -> str:
    path = folder / "build/zephyr/.config"
    return path.read_text() if path.exists() else ""


def _west_build(
    workspace: Workspace, board: Board, folder: Path, *options: str, is_riscv: bool
) -> None:
    assert board.zephyr
    name, toolchain = board.zephyr.board_in(workspace.version), Toolchain.find(is_riscv)
    images = ["-DCONFIG_BUILD_OUTPUT_HEX=y", "-DCONFIG_BUILD_OUTPUT_BIN=y"]
    command = ["build", "--pristine", "--no-sysbuild", *options, "--board", name]
    settings = [*toolchain.definitions, *images, f"-DUSER_CACHE_DIR={folder.parent / '.zephyr'}"]
    try:
        arguments = [*command, "--build-dir", str(folder / "build"), str(folder), "--", *settings]
        workspace.west(arguments, BuildError, toolchain.environment)
    except BuildError as error:
        raise _explained(error, name, workspace) from None


def _explained(error: BuildError, name: str, workspace: Workspace) -> KilnError:
    if "No board named" in error.log:
        return BoardError(
            f"unknown board {name!r}: it is neither one of {', '.join(shipped_boards())}, "
            f"nor in Zephyr {workspace.release}'s `west boards`"
        )
    if targets := re.search(r"Valid board targets for.*?:\s+((?:\S+/\S+\s+)+)", error.log, re.S):
        return BoardError(f"Zephyr knows {name!r} only as {', '.join(targets[1].split())}")
    if missing := re.search(r"No module named '(\w+)'", error.log):
        requirements = workspace.base / "scripts/requirements-base.txt"
        return MissingToolError(f"Zephyr needs {missing[1]}; run `pip install -r {requirements}`")
    if "undefined node label 'zephyr_udc0'" in error.log:
        return BoardError(f"{name} has no USB device controller in Zephyr")
    return error
