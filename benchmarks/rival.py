"""Wraps what emx-onnx-cgen makes of a model as a bundle, so that the same meter measures it."""

import json
from pathlib import Path

import tensorkiln as tk
from tensorkiln.errors import BuildError
from tensorkiln.support.tools import run_tool


def rival_bundle(model: Path, folder: Path) -> tk.Bundle:
    """For one input and one output. Its temporaries go on the stack, and its weights in the C."""
    ours, limit = tk.compile(model).manifest, str(2**30)
    settings = ["--large-temp-threshold", limit, "--large-weight-threshold", limit]
    command = ["emx-onnx-cgen", "compile", "--model-name", "rival", *settings]
    run_tool([*command, model, folder / "rival.c"], BuildError)
    (given,), (result,) = ours["inputs"], ours["outputs"]
    size = given["bytes"] + result["bytes"]
    (folder / "m.h").write_text(
        "#define STACK_WORDS 524288 /* for the meter's harness */\n"
        f"typedef union {{ unsigned char bytes[{size}]; float aligned; }} m_arena_t;\n"
        "void m_init(m_arena_t *arena);\nint m_run(m_arena_t *arena);\n"
    )
    (folder / "m.c").write_text(
        '#include "m.h"\n#include "rival.c"\nvoid m_init(m_arena_t *arena) { (void)arena; }\n'
        "int m_run(m_arena_t *arena) {\n"
        f"    rival((void *)arena->bytes, (void *)(arena->bytes + {given['bytes']}));\n"
        "    return 0;\n}\n"
    )
    tensors = {"inputs": [given | {"offset": 0}], "outputs": [result | {"offset": given["bytes"]}]}
    manifest = ours | tensors | {"name": "m", "sources": ["m.c"], "arena_bytes": size}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return tk.Bundle.open(folder)
