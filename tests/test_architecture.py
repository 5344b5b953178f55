"""Imports go one way: a module may import only from its own part and from earlier ones."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "host/tensorkiln"
COMPILER = ["frontend", "passes", "kernels", "memory", "codegen", "compiler", "trials"]
AFTER_THE_COMPILER = [
    "meter",
    "project",
    "rpc",
    "flash",
    "verify",
    "api",
    "profiling",
    "tuning",
    "hil",
    "cli",
    "__init__",
    "__main__",
]
ORDER = COMPILER + AFTER_THE_COMPILER  # any other module is shared ground, beneath them all


def rank(part):
    return ORDER.index(part) if part in ORDER else -1


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "part",
    sorted(
        path.stem
        for path in PACKAGE.glob("*")
        if path.suffix == ".py" or (path / "__init__.py").exists()
    ),
)
def test_imports_go_one_way(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for top, *rest in imports(path):
            assert top not in ("tvm", "tvm_ffi") or part in COMPILER, path
            if top == "tensorkiln":
                assert rank(rest[0]) <= rank(part), f"{path} imports {rest[0]}"
                if part not in COMPILER and rest[0] in COMPILER:
                    assert (part, rest[0]) in (("api", "compiler"), ("tuning", "trials")), path
