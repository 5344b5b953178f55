"""Results go to standard output, as text or as one JSON object. All else goes to standard error."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from tensorkiln.errors import KilnError


class Report:
    def __init__(self, as_json: bool) -> None:
        self._as_json, self._has_result = as_json, False

    def result(self, text: str, /, **fields: Any) -> None:
        self._has_result = True
        if self._as_json:
            # JSON has no NaN or Infinity, so they become those words as strings.
            text = json.dumps(json.loads(json.dumps(fields, default=str), parse_constant=str))
        print(text, flush=True)

    def lines(self, lines: Iterable[str]) -> None:
        """Text that goes before the result, and that may be too long to hold."""
        for line in lines:
            print(line)

    def failure(self, error: KilnError) -> None:
        note(f"kiln: {error}")
        if self._as_json and not self._has_result:
            problems = [{"node": n, "reason": r} for n, r in getattr(error, "problems", ())]
            details = {"unsupported": problems} if problems else {}
            self.result("", error=str(error), kind=type(error).__name__, **details)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
