"""Finds the functions marked KILN_CALL in C sources, and works out their boxed wrappers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.errors import InputError
from tensorkiln.support.resources import FIRMWARE

_BUILT_IN_PREFIX = "kiln_call_"
_MAX_WORDS, _MAX_CALLS = 4, 256
_LETTERS = {"uint32_t": "u", "int32_t": "i", "float": "f", "bool": "t", "kiln_bytes": "b"}
_COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_DECLARATION = re.compile(r"\bKILN_CALL\b([^(;{]*)(?:\(([^)]*)\))?")


@dataclass(frozen=True)
class _Parameter:
    c_type: str
    is_result: bool

    @property
    def declared(self) -> str:
        return f"{self.c_type} *" if self.is_result else self.c_type

    @property
    def letter(self) -> str:
        return _LETTERS[self.c_type]


@dataclass(frozen=True)
class Call:
    symbol: str
    parameters: list[_Parameter]

    @property
    def is_built_in(self) -> bool:
        return self.symbol.startswith(_BUILT_IN_PREFIX)

    @property
    def name(self) -> str:
        return self.symbol.removeprefix(_BUILT_IN_PREFIX)

    @property
    def prototype(self) -> str:
        return ", ".join(p.declared for p in self.parameters) or "void"

    @property
    def arguments(self) -> str:
        return "".join(p.letter for p in self.parameters if not p.is_result)

    @property
    def results(self) -> str:
        return "".join(p.letter for p in self.parameters if p.is_result)

    @property
    def argument_words(self) -> int:
        return len(self.arguments.replace("b", ""))

    @property
    def result_words(self) -> int:
        return len(self.results.replace("b", ""))

    @property
    def actuals(self) -> list[str]:
        """The wrapper's C expression for each parameter."""
        actuals = []
        for index, (parameter, place) in enumerate(self._places()):
            if parameter.is_result:
                place = f"&flag{index}" if parameter.c_type == "bool" else f"&{place}"
            actuals.append(place)
        return actuals

    @property
    def flags(self) -> list[tuple[str, str]]:
        """For each bool result, a local and the reply word to copy it to, as their types differ."""
        return [
            (f"flag{index}", place)
            for index, (p, place) in enumerate(self._places())
            if p.is_result and p.c_type == "bool"
        ]

    def _places(self) -> list[tuple[_Parameter, str]]:
        places, used = [], {"in": 0, "out": 0}
        for parameter in self.parameters:
            box = "out" if parameter.is_result else "in"
            if parameter.c_type == "kiln_bytes":
                places.append((parameter, f"{box}->bytes"))
            else:
                member = parameter.letter.replace("t", "u")
                places.append((parameter, f"{box}->words[{used[box]}].{member}"))
                used[box] += 1
        return places


def find_calls(sources: Mapping[str, bytes]) -> list[Call]:
    """The table: the built-in calls, then those in the user's sources."""
    calls: dict[str, Call] = {}
    built_in = {"kiln_calls.h": (FIRMWARE / "rpc/kiln_calls.h").read_bytes()}
    for file, source in {**built_in, **sources}.items():
        code = _COMMENT_OR_STRING.sub(" ", source.decode(errors="replace"))
        for head, parameters in _DECLARATION.findall(code):
            call = _parse(file, head.split(), parameters)
            if calls.setdefault(call.name, call) != call:
                raise InputError(f"{file}: there is already another call named {call.name}")
    if len(calls) > _MAX_CALLS:
        raise InputError(f"the table holds at most {_MAX_CALLS} calls")
    return list(calls.values())


def _parse(file: str, head: list[str], parameter_list: str) -> Call:
    if len(head) != 2 or head[0] != "int":
        raise InputError(f"{file}: expected `KILN_CALL int name(...)`, not `{' '.join(head)}`")
    parameters = []
    for text in parameter_list.split(",") if parameter_list.strip() not in ("", "void") else []:
        match = re.fullmatch(r"\s*(?:const\s+(?=[^*]*$))?(\w+)\s*(\*?)\s*\w*\s*", text)
        if not match or match[1] not in _LETTERS:
            raise InputError(
                f"{file}: {head[1]}() takes `{text.strip()}`, but a call's arguments are "
                f"{', '.join(_LETTERS)}, and its results are pointers to them"
            )
        parameters.append(_Parameter(match[1], bool(match[2])))
    call = Call(head[1], parameters)
    words = max(call.argument_words, call.result_words)
    if words > _MAX_WORDS or max(call.arguments.count("b"), call.results.count("b")) > 1:
        raise InputError(
            f"{file}: {head[1]}() may take {_MAX_WORDS} numbers and one kiln_bytes, "
            "and give as many"
        )
    return call
