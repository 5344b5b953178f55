"""Checks a user's values against type annotations, with pydantic.

Pydantic is slow to import, so that waits until there is a value to check.
"""

import functools
import re
from collections.abc import Callable
from numbers import Integral
from typing import Annotated, Any

from tensorkiln.errors import InputError


class Must:
    """In `Annotated`: pydantic's constraints on the type, and the words for any failure."""

    def __init__(self, wording: str, **constraints: object) -> None:
        self._wording, self._constraints = wording, constraints

    def __get_pydantic_core_schema__(self, kind: Any, schema_of: Callable[[Any], Any]) -> Any:
        from pydantic_core.core_schema import chain_schema, custom_error_schema, is_instance_schema

        schema = schema_of(kind) | self._constraints
        if kind is int:  # pydantic would take text too, or with `strict` no integer of NumPy's
            schema = chain_schema([is_instance_schema(Integral), schema])
        return custom_error_schema(schema, "must", custom_error_message=f"must {self._wording}")


Whole = Annotated[int, Must("be a whole number from 0", ge=0)]
Positive = Annotated[int, Must("be a whole number from 1", ge=1)]
Switch = Annotated[bool, Must("be true or false")]


def validated(name: str, value: object, kind: Any) -> Any:
    """The value, converted to the type. An error calls it by this name."""
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, (name, *problem["loc"])))
        demand = re.sub(r"^Input should", "must", problem["msg"])
        raise InputError(f"{place} {demand}, not {problem['input']!r}") from None


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
