"""Options that are declared once, as the fields of a dataclass.

Their keywords, checks, flags, help and rows in the reference are all read from there.
"""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, ParamSpec, TypeVar, get_args, get_origin

from tensorkiln.support.validation import validated

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Option:
    help: str
    default: Any
    flag: str | None  # "" for the keyword with dashes; None if only Python has the option
    convert: Callable[[Any], Any] | None  # takes the forms of a value that pydantic does not
    page: str  # of the docs, with more to say
    argument: Mapping[str, Any]  # for argparse's add_argument
    kind: Any = Any  # the field's type

    def flag_for(self, keyword: str) -> str | None:
        return f"--{keyword.replace('_', '-')}" if self.flag == "" else self.flag

    def of_type(self, kind: Any) -> "Option":
        """The values of a Literal become the flag's choices."""
        literals = [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]
        choices = {"choices": get_args(literals[0])} if literals else {}
        return replace(self, kind=kind, argument={**self.argument, **choices})

    def read(self, keyword: str, value: Any) -> Any:
        if value is self.default:
            return value
        return validated(keyword, self.convert(value) if self.convert else value, self.kind)


def option(
    help: str,
    *,
    default: Any = None,
    flag: str | None = "",
    convert: Callable[[Any], Any] | None = None,
    page: str = "",
    in_repr: bool = True,
    **argument: Any,
) -> Any:
    """A field of a dataclass. One whose default is False is a switch."""
    if default is False:
        argument = {"action": "store_true"}
    metadata = {Option: Option(help, default, flag, convert, page, argument)}
    return field(default_factory=lambda: default, repr=in_repr, metadata=metadata)


def listed(value: Any) -> Any:
    """For `convert`: a single name or path stands for a list of one."""
    return [value] if isinstance(value, str | os.PathLike) else value


def declared(*groups: Any) -> dict[str, Option]:
    """The options of these dataclasses, by keyword."""
    return {
        each.name: each.metadata[Option].of_type(each.type)
        for group in groups
        for each in fields(group)
        if Option in each.metadata
    }


def only(keywords: Mapping[str, Any], *groups: Any) -> dict[str, Any]:
    """Those of the keywords that belong to the groups. None stands for the default."""
    return {name: keywords[name] for name in declared(*groups) if keywords.get(name) is not None}


def checked(keywords: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """As `only`, with each value checked against its field's type, and converted to it."""
    options = declared(group)
    return {name: options[name].read(name, value) for name, value in only(keywords, group).items()}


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
