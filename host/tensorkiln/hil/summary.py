"""Gathers what all workers report into the run's verdict and its table of figures."""

from collections.abc import Sequence
from pathlib import Path

import pytest

_HEADINGS = ("Board", "Model", "Figure", "Value", "Source")


class Summary:
    def __init__(self, config: pytest.Config, asked_for: Sequence[str]) -> None:
        self._config = config
        self._untested = [] if config.option.collectonly else list(asked_for)
        self._worst: dict[tuple[str, ...], tuple[float, tuple[str, ...]]] = {}

    @property
    def _rows(self) -> list[tuple[str, ...]]:
        """If several tests measured the same figure, its row shows the worst value."""
        return sorted(row for _, row in self._worst.values())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if outcome := getattr(report, "kiln", None):
            for badness, *row in outcome["rows"]:
                key, entry = tuple(row[:3]), (badness, tuple(row))
                self._worst[key] = max(self._worst.get(key, entry), entry)
            if outcome["was_tested"] and outcome["board"] in self._untested:
                self._untested.remove(outcome["board"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._untested and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if path := self._config.option.kiln_summary:
            rows = [_HEADINGS, ("---", "---", "---", "--:", "---"), *self._rows]
            table = [f"| {' | '.join(row)} |" for row in rows]
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with Path(path).open("a", encoding="utf-8") as file:
                print("### Tensorkiln\n", *table, "", *self._complaints(), sep="\n", file=file)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._rows or self._untested:
            terminalreporter.section("Tensorkiln")
        rows = [_HEADINGS, *self._rows] if self._rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = zip(row, "<<<><", widths, strict=True)
            line = "  ".join(f"{text:{side}{width}}" for text, side, width in cells)
            terminalreporter.line(line.rstrip())
        for complaint in self._complaints():
            terminalreporter.line(complaint, red=True)

    def _complaints(self) -> list[str]:
        return [f"FAILED: {board} was asked for, but never tested." for board in self._untested]
