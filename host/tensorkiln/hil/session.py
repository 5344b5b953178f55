"""What one pytest process knows about its boards, and how it tells a broken rig from a failure."""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from tensorkiln.boards import Board, find_board
from tensorkiln.errors import RIG_FAULTS, KilnError, MissingToolError, RigError
from tensorkiln.hil.fixture import Kiln
from tensorkiln.hil.hardware_map import HardwareMap, Unit
from tensorkiln.hil.labgrid import LabgridRig
from tensorkiln.hil.rigs import EmulatedRig, LocalRig, Rig
from tensorkiln.project.workspace import Workspace

_NOT_THE_MODEL = (RigError, MissingToolError)
_FIXTURE = pytest.StashKey[Kiln]()


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._options, self._rigs = config.option, dict[str, Rig]()
        try:
            self._map = self._read_map()
            wanted = self._options.kiln_board or [unit.board for unit in self._map.boards]
            found = [(self._find(name), name) for name in wanted or config.getini("kiln_boards")]
        except KilnError as error:
            raise pytest.UsageError(str(error)) from None
        self._boards = {board.name: (board, given) for board, given in found}
        self.boards = list(self._boards)
        self.asked_for = self.boards if wanted else []
        if self._options.kiln_emulate and (self._own_unit("") or self._options.kiln_labgrid):
            raise pytest.UsageError(
                "--kiln-emulate needs no board, so it takes no port, probe, runner or labgrid"
            )
        if self._own_unit("") and len(self.boards) > 1:
            raise pytest.UsageError(
                "--kiln-port, --kiln-probe and --kiln-runner are for one board; "
                "describe several in a --kiln-hardware-map"
            )

    @contextlib.contextmanager
    def fixture(self, test: pytest.Item, name: str) -> Iterator[Kiln]:
        board, given = self._boards[name]
        if name not in self._rigs:
            self._rigs[name] = self._make_rig(board)
        with contextlib.closing(Kiln(test, name, given, self._rigs[name])) as kiln:
            test.stash[_FIXTURE] = kiln
            yield kiln

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """The whole test runs again, because a reset loses the state that it had built up."""
        kiln = item.stash.get(_FIXTURE, None)
        try:
            return (yield)
        except RIG_FAULTS as fault:
            if kiln is None:
                raise
            kiln.recover(fault)
        try:
            return item.runtest()
        except RIG_FAULTS as fault:
            raise kiln.give_up(fault) from fault

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        kiln = item.stash.get(_FIXTURE, None)
        if kiln is None or call.when == "teardown" or (call.when == "setup" and report.passed):
            return report
        is_rig = call.excinfo is not None and isinstance(call.excinfo.value, _NOT_THE_MODEL)
        if call.excinfo and is_rig:
            report.when, report.outcome = "setup", "failed"  # pytest reports this as an error
            report.longrepr = f"{call.excinfo.value}\n\n{kiln.evidence()}"
        elif report.failed and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection(f"Tensorkiln: {kiln.board}", kiln.evidence())
        figures = kiln.figures()
        item.user_properties.append(("kiln.board", kiln.board))
        for model, figure in figures:
            name = f"kiln.{model}.{figure.name}"
            item.user_properties += [(name, figure.value), (f"{name}.source", figure.source)]
        report.kiln = {
            "board": kiln.board,
            "was_tested": kiln.has_deployed and not is_rig,
            "rows": [
                [f.badness, kiln.board, model, f.label, f.text, f.source] for model, f in figures
            ],
        }
        return report

    def pytest_unconfigure(self) -> None:
        for rig in self._rigs.values():
            rig.close()

    def _read_map(self) -> HardwareMap:
        path = self._options.kiln_hardware_map
        return HardwareMap.load(Path(path)) if path else HardwareMap(format=1, boards=[])

    def _find(self, name: str) -> Board:
        return find_board(name, or_zephyrs=self._options.kiln_zephyr or Workspace.exists())

    def _own_unit(self, board: str) -> Unit | None:
        fields = {key: getattr(self._options, f"kiln_{key}") for key in ("port", "probe", "runner")}
        return Unit(board=board, **fields) if any(fields.values()) else None

    def _make_rig(self, board: Board) -> Rig:
        if self._options.kiln_emulate:
            return EmulatedRig()
        own, wait = self._own_unit(board.name), self._options.kiln_wait
        units = [own] if own else [u for u in self._map.boards if board.answers_to(u.board)]
        if self._options.kiln_labgrid and not units and not board.is_native:
            return LabgridRig(self._options.kiln_labgrid, board.name, wait)
        if board.is_emulated and not any(unit.port for unit in units):
            return EmulatedRig()
        return LocalRig(units or [Unit(board=board.name)], self._map.lock_folder, wait)
