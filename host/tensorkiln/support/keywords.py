"""Options that are declared once, as the fields of a dataclass.

Their keywords, flags, help and rows in the reference are all read from there.
"""

import difflib
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

from tensorkiln.errors import InputError

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Option:
    help: str
    default: Any
    flag: str | None  # "" for the keyword with dashes; None if only Python has the option
    check: Callable[[Any], Any] | None  # refuses a wrong value, and returns its usual form
    page: str  # of the docs, with more to say
    argument: Mapping[str, Any]  # for argparse's add_argument

    def flag_for(self, keyword: str) -> str | None:
        return f"--{keyword.replace('_', '-')}" if self.flag == "" else self.flag


def option(
    help: str,
    *,
    default: Any = None,
    flag: str | None = "",
    check: Callable[[Any], Any] | None = None,
    page: str = "",
    in_repr: bool = True,
    **argument: Any,
) -> Any:
    """A field of a dataclass. One whose default is False is a switch."""
    if default is False:
        check, argument = bool, {"action": "store_true"}
    metadata = {Option: Option(help, default, flag, check, page, argument)}
    return field(default_factory=lambda: default, repr=in_repr, metadata=metadata)


def counted(what: str, unit: str) -> Callable[[Any], int]:
    """An option's check that its value is a positive whole number."""

    def check(value: Any) -> int:
        if not (isinstance(value, Integral) and int(value) > 0):
            raise InputError(f"{what} must be a positive number of {unit}, not {value!r}")
        return int(value)

    return check


def declared(*groups: Any) -> dict[str, Option]:
    """The options of these dataclasses, by keyword."""
    return {
        each.name: each.metadata[Option]
        for group in groups
        for each in fields(group)
        if Option in each.metadata
    }


def only(keywords: Mapping[str, Any], *groups: Any) -> dict[str, Any]:
    """Those of the keywords that belong to the groups. None stands for the default."""
    return {name: keywords[name] for name in declared(*groups) if keywords.get(name) is not None}


def checked(keywords: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """As `only`, with each value checked and in its usual form."""
    options, values = declared(group), only(keywords, group)
    for name, value in values.items():
        choices = options[name].argument.get("choices")
        if choices and value not in choices:
            raise InputError(f"{name} can be {' or '.join(map(str, choices))}, not {value!r}")
        if check := options[name].check:
            values[name] = check(value)
    return values


def keyword_types(name: str, *groups: Any) -> Any:
    """A TypedDict of the groups' keywords."""
    types = {each.name: each.type for group in groups for each in fields(group)}
    make: Any = typing.TypedDict
    return make(name, {keyword: types[keyword] for keyword in declared(*groups)}, total=False)


def takes(*groups: Any) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Makes a function's `**keywords` these groups' options, in its signature too, and no other."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
            for name, each in declared(*groups).items()
        ]
        known = [parameter.name for parameter in parameters]

        @functools.wraps(function)
        def strict(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
            __tracebackhide__ = True
            if unknown := keywords.keys() - known:
                name = min(unknown)
                message = f"{function.__name__}() got an unexpected keyword argument {name!r}"
                close = difflib.get_close_matches(name, known, n=1)
                raise TypeError(f"{message}; did you mean {close[0]!r}?" if close else message)
            return function(*arguments, **keywords)

        vars(strict)["__signature__"] = signature.replace(parameters=parameters)
        return strict

    return decorate
