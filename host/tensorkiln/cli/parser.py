"""The command line's grammar."""

import argparse
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

from tensorkiln.cli import commands
from tensorkiln.cpus import CPUS
from tensorkiln.errors import InputError
from tensorkiln.options import GOALS, WEIGHT_TYPES
from tensorkiln.rpc.device import DEFAULT_TIMEOUT

_BIN_TYPES = ("uint8", "int8", "uint16", "int16", "int32", "float32", "float64")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def make_parser() -> Parser:
    root = Parser(prog="kiln", description="Turn a trained model into microcontroller firmware.")
    subparsers = root.add_subparsers(metavar="COMMAND", required=True)

    def command(run: Callable[..., Any], example: str) -> Parser:
        name = run.__name__.removesuffix("_command").replace("_", "-")
        parser = subparsers.add_parser(
            name,
            help=run.__doc__,
            description=run.__doc__,
            epilog=f"example:\n  kiln {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.set_defaults(command=run)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        return parser

    parser = command(commands.compile_command, "kws.tflite --cpu cortex-m4 -o kws")
    _model(parser, "a .tflite or .onnx file")
    parser.add_argument("--cpu", required=True, choices=CPUS, metavar="CPU", help=", ".join(CPUS))
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="the bundle's folder, or a .tar"
    )

    parser = command(commands.build_command, "kws.tflite --board qemu-m4 -o project")
    _model(parser, "a model file, or a bundle's folder")
    _board(parser, required=True)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the project's folder")

    parser = command(commands.flash_command, "kws.tflite --board nrf52840dk")
    _model(parser, "a model file, or the folder of a bundle or a project")
    _board(parser, required=False)
    _connection(parser)

    parser = command(commands.run_command, "kws.tflite --board qemu-m4 --input x.npy")
    _model(parser, "as for flash; not needed with --port", nargs="?")
    _board(parser, required=False)
    _connection(parser)
    _inputs(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npz", help="save the outputs")
    parser.add_argument("--dequantize", action="store_true", help="print real values, not codes")
    parser.add_argument("--labels", type=Path, metavar="FILE", help="the classes, one on each line")
    parser.add_argument("--top", type=_positive(int), metavar="K", help="print the K best classes")

    parser = command(commands.verify_command, "kws.tflite --board qemu-m4")
    _model(parser, "a .tflite or .onnx file")
    _board(parser, required=False)
    _connection(parser)
    _inputs(parser)
    parser.add_argument(
        "--samples", type=_positive(int), default=8, metavar="N", help="seeded, without --input"
    )

    parser = command(commands.profile_command, "kws.tflite --board qemu-m4 --html kws.html")
    _model(parser, "a model file, or a bundle's folder")
    _board(parser, required=True)
    _connection(parser)
    _inputs(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    parser.add_argument(
        "--mhz", type=_positive(float), metavar="N", help="estimate the latency at this clock"
    )

    parser = command(commands.tune_command, "kws.tflite --board qemu-m4 --trials 64 -o kws.json")
    _model(parser, "a .tflite or .onnx file")
    _board(parser, required=True)
    _connection(parser)
    parser.add_argument(
        "--trials", type=_positive(int), default=64, metavar="N", help="in all (%(default)s)"
    )
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="FILE", help="resumed if it exists"
    )

    parser = command(commands.inspect_command, "kws.tflite")
    _model(parser, "a .tflite or .onnx file")
    parser.add_argument(
        "--cpu", default="cortex-m4", choices=CPUS, metavar="CPU", help="(%(default)s)"
    )

    command(commands.boards_command, "--json")
    command(commands.doctor_command, "")
    parser = command(commands.cache_command, "--clear")
    parser.add_argument("--clear", action="store_true", help="delete all that is cached")
    command(commands.cmake_module_command, "")
    return root


def _model(parser: Parser, meaning: str, **settings: Any) -> None:
    parser.add_argument("model", metavar="MODEL", help=meaning, **settings)
    add = parser.add_argument_group("compiling").add_argument
    add("--name", help="starts every C symbol (default: the file's stem)")
    add("--shape", action="append", type=_shape, metavar="INPUT=1,3,32,32", help="fix open axes")
    add("--optimize", choices=GOALS, help="ram gives the smallest arena (default: speed)")
    add(
        "--ram-limit",
        type=_size,
        metavar="BYTES",
        help="the fastest plan whose arena fits, such as 20000 or 24K (default: what a board has)",
    )
    add("--tuning", type=Path, metavar="FILE", help="use the schedules that `kiln tune` found")
    add(
        "--hardware",
        action="extend",
        type=_settings,
        metavar="cache_bytes=4K,…",
        help=f"override {', '.join(vars(CPUS['generic'].hardware))}",
    )
    add("--weights", choices=WEIGHT_TYPES, help="store float weights in half the flash")
    add("--microtvm", action="store_true", help="also emit microTVM's tvmgen_NAME.h")
    add("--keep-dead-channels", action="store_true", help="compute even what changes no result")


def _board(parser: Parser, required: bool) -> None:
    add = parser.add_argument_group("building").add_argument
    add("--board", required=required, help="a name from `kiln boards` or Zephyr, or a board file")
    add("--zephyr", action="store_true", help="a Zephyr application, not bare metal")
    add("--usb", action=argparse.BooleanOptionalAction, help="under Zephyr, RPC over USB CDC ACM")
    add(
        "--functions",
        action="append",
        default=[],
        metavar="FILE.c",
        help="a source or header of yours; its KILN_CALL functions join the RPC table",
    )


def _connection(parser: Parser) -> None:
    add = parser.add_argument_group("connecting").add_argument
    add("--port", help="a serial device, socket://HOST:PORT or rfc2217://HOST:PORT")
    add("--probe", help="the probe's serial number; HOST:PORT for gdb; the drive's folder for copy")
    add("--runner", help="openocd, pyocd, gdb, copy, or one of west's (default: the board's)")
    add("--force", action="store_true", help="flash even a board that already runs this build")
    add("--flash-timeout", type=_positive(float), metavar="SECONDS", help="for the runner")
    add("--baud", type=_positive(int), metavar="N", help="default: the board's, or 115200")
    add(
        "--timeout",
        type=_positive(float),
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long a board may be silent; a running model is not (default: %(default)g)",
    )


def _inputs(parser: Parser) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--input",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help=".npy, .npz, .bin, .csv, .png, .jpg or a folder of them; one for each input, in order",
    )
    add("--values", choices=["raw", "real"], help="what the numbers for a quantized input are")
    add("--resize", action="store_true", help="stretch images to the input's size")
    add("--scale", type=_ratio, metavar="X", help="multiply the data by this, such as 1/255")
    add("--offset", type=_ratio, metavar="X", help="and then add this")
    add("--bin-type", choices=_BIN_TYPES, metavar="TYPE", help="of .bin files, if not the input's")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"expected INPUT=1,3,32,32, not {text!r}")
    return name, tuple(map(int, sizes.split(",")))


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"([1-9]\d*)([KM]?)", text.upper().replace("_", ""))):
        raise argparse.ArgumentTypeError(f"expected bytes such as 20000 or 24K, not {text!r}")
    return int(found[1]) << {"": 0, "K": 10, "M": 20}[found[2]]


def _ratio(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    try:
        return float(Fraction(numerator) / Fraction(denominator or 1))
    except (ValueError, ArithmeticError):
        raise argparse.ArgumentTypeError(
            f"expected a number such as 0.5 or 1/255, not {text!r}"
        ) from None


def _settings(text: str) -> list[tuple[str, int]]:
    words = {"false": 0, "true": 1, "0": 0}
    pairs = (setting.partition("=")[::2] for setting in text.split(","))
    return [(name.strip(), words[v] if v in words else _size(v)) for name, v in pairs]


def _positive(number: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := number(text)) < 2**31:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    positive_number.__name__ = "number"  # argparse shows this
    return positive_number
