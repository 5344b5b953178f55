"""Describes the public interface of whichever Tensorkiln is imported."""

import argparse
import dataclasses
import importlib
import inspect
import typing

# By module: the public names, and the types that the API takes or returns.
NAMES = {
    "tensorkiln": "Bundle Device Hardware build compile connect deploy load profile tune",
    "tensorkiln.api": "build compile connect deploy load",
    "tensorkiln.batches": "Batch",
    "tensorkiln.boards": "Board",
    "tensorkiln.bundle": "Bundle",
    "tensorkiln.hardware": "Hardware",
    "tensorkiln.hil.checks": "DeviceUnderTest",
    "tensorkiln.hil.fixture": "Kiln",
    "tensorkiln.meter": "Measurement measure",
    "tensorkiln.native": "LoadedModel",
    "tensorkiln.options": "CompileKeywords",
    "tensorkiln.profiling": "Profile profile",
    "tensorkiln.profiling.report": "Profile",
    "tensorkiln.profiling.timers": "Times",
    "tensorkiln.project.project": "Project Usage",
    "tensorkiln.rpc.description": "Description Timing",
    "tensorkiln.rpc.device": "Device",
    "tensorkiln.rpc.link": "Traffic",
    "tensorkiln.tensors": "TensorSpec",
    "tensorkiln.tuning": "Progress Result log_latency show_table tune",
    "tensorkiln.tuning.callbacks": "Progress TaskProgress",
    "tensorkiln.tuning.search": "Result",
    "tensorkiln.verify": "Verdict",
}


def describe():
    errors = importlib.import_module("tensorkiln.errors")
    found = {
        f"tensorkiln.errors:{name}": {"bases": [base.__name__ for base in value.__mro__]}
        for name, value in vars(errors).items()
        if inspect.isclass(value) and issubclass(value, Exception)
    }
    for module, names in NAMES.items():
        for name in names.split():
            found |= _described(f"{module}:{name}", getattr(importlib.import_module(module), name))
    exported = {"tensorkiln": {"members": sorted(importlib.import_module("tensorkiln").__all__)}}
    return found | exported | _commands() | _plugin()


def _described(path, value):
    if not inspect.isclass(value):
        return {path: _signature(value)}
    if typing.is_typeddict(value):
        return {path: {"keywords": sorted(value.__annotations__)}}
    members = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = {*members, *(field.name for field in fields), *getattr(value, "model_fields", ())}
    methods = {f"{path}.{n}": _signature(m) for n, m in members.items() if inspect.isfunction(m)}
    return {path: {"members": sorted(names)}, **methods}


def _signature(function):
    positional, keywords, required = [], [], []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            positional.append(each.name)
        elif each.kind == each.KEYWORD_ONLY:
            keywords.append(each.name)
        elif typing.get_origin(each.annotation) is typing.Unpack:
            keywords += typing.get_args(each.annotation)[0].__annotations__
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            required.append(each.name)
    return {"positional": positional, "keywords": sorted(keywords), "required": required}


def _commands():
    root = importlib.import_module("tensorkiln.cli.parser").make_parser()
    (commands,) = (a for a in root._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"kiln {name}": {
            "flags": [flag for action in parser._actions for flag in action.option_strings],
            "choices": [f"{_name(a)}={c}" for a in parser._actions for c in a.choices or ()],
            "required": [_name(action) for action in parser._actions if action.required],
        }
        for name, parser in commands.choices.items()
    }


def _name(action):
    return action.option_strings[-1] if action.option_strings else action.metavar


def _plugin():
    from _pytest.config.argparsing import Parser

    parser = Parser(_ispytest=True)
    importlib.import_module("tensorkiln.hil.plugin").pytest_addoption(parser)
    options = [option for group in parser._groups for option in group.options]
    return {"pytest": {"flags": [name for option in options for name in option.names()]}}
