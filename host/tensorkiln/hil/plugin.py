"""The pytest plugin's entry point. Every pytest run loads it, so it imports nothing until used."""

from collections.abc import Iterator
from fnmatch import fnmatch
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tensorkiln.hil.fixture import Kiln
    from tensorkiln.hil.session import Session

_SESSION = pytest.StashKey["Session"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kiln", "Tensorkiln").addoption
    add("--kiln-board", action="append", default=[], metavar="BOARD", help="once for each board")
    add("--kiln-zephyr", action="store_true", help="build Zephyr applications")
    add("--kiln-build-only", action="store_true", help="build and check sizes; use no board")
    add("--kiln-emulate", action="store_true", help="boot real boards' images in emulators")
    add("--kiln-port", metavar="PORT", help="the one board's serial port")
    add("--kiln-probe", metavar="PROBE", help="the one board's debug probe")
    add("--kiln-runner", metavar="RUNNER", help="what programs the one board")
    add("--kiln-hardware-map", metavar="FILE", help="the boards on this machine")
    add("--kiln-labgrid", metavar="HOST:PORT", help="take boards from this labgrid coordinator")
    add("--kiln-wait", type=float, default=600, metavar="SECONDS", help="for a board to be free")
    add("--kiln-call-limit", type=float, default=120, metavar="SECONDS", help="then it has hung")
    add("--kiln-update-baseline", action="store_true", help="write baselines; do not check them")
    add("--kiln-summary", metavar="FILE", help="append the figures as a Markdown table")
    parser.addini("kiln_boards", "boards to use when none is asked for", "args", default=["host"])


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kiln_only(*patterns): run on these boards alone")
    config.addinivalue_line("markers", "kiln_skip(*patterns, reason): skip these boards")
    if config.option.kiln_board or config.option.kiln_hardware_map:
        _session(config)  # a mistake in the options then ends the run at once
    if not hasattr(config, "workerinput"):
        from tensorkiln.hil.summary import Summary

        asked_for = _session(config).asked_for if _SESSION in config.stash else []
        config.pluginmanager.register(Summary(config, asked_for), "kiln-summary")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "kiln_board" in metafunc.fixturenames:
        boards = _session(metafunc.config).boards
        cases = [
            pytest.param(name, id=name, marks=_skips(metafunc.definition, name)) for name in boards
        ]
        metafunc.parametrize("kiln_board", cases, indirect=True)


@pytest.fixture
def kiln_board(request: pytest.FixtureRequest) -> str:
    """The name of the board that this run of the test is for."""
    return str(request.param)


@pytest.fixture
def kiln(request: pytest.FixtureRequest, kiln_board: str) -> Iterator["Kiln"]:
    """Deploys models: `kiln.deploy(model)`. The test runs once for each board."""
    with _session(request.config).fixture(request.node, kiln_board) as fixture:
        yield fixture


def _skips(test: pytest.Item, board: str) -> list[pytest.MarkDecorator]:
    return [
        pytest.mark.skip(reason=marker.kwargs.get("reason", f"not for {board}"))
        for name, skips_a_match in (("kiln_only", False), ("kiln_skip", True))
        for marker in test.iter_markers(name)
        if any(fnmatch(board, pattern) for pattern in marker.args) == skips_a_match
    ]


def _session(config: pytest.Config) -> "Session":
    if _SESSION not in config.stash:
        from tensorkiln.hil.session import Session

        config.stash[_SESSION] = Session(config)
        config.pluginmanager.register(config.stash[_SESSION], "kiln-session")
    return config.stash[_SESSION]
