"""The docs' way to share a buffer, with a model that keeps state."""

import numpy as np

import tensorkiln as tk
from tensorkiln.samples import seeded_inputs
from tests.support import DIGITS, STRICT, run, shared
from tests.support.harness import SANITIZED
from tests.support.pages import blocks

MAIN = """
#include <stdio.h>

int main(void) {
    wake_init(wake_arena);
    commands_init(commands_arena);
    while (fread(wake_input0(wake_arena), WAKE_INPUT0_BYTES, 1, stdin) && !wake_run(wake_arena)) {
        fwrite(wake_output0(wake_arena), WAKE_OUTPUT0_BYTES, 1, stdout);
        if (!fread(commands_input0(commands_arena), COMMANDS_INPUT0_BYTES, 1, stdin)) return 1;
        if (commands_run(commands_arena)) return 1;
        fwrite(commands_output0(commands_arena), COMMANDS_OUTPUT0_BYTES, 1, stdout);
    }
    return sizeof shared >= WAKE_ARENA_BYTES + COMMANDS_ARENA_BYTES;
}
"""


def test_two_models_take_turns(tmp_path):
    wake = tk.compile(shared("models/public/trained_lstm_int8.tflite"), name="wake")
    commands = tk.compile(DIGITS, name="commands")
    assert wake.manifest["state_bytes"] > 0 == commands.manifest["state_bytes"]
    (tmp_path / "main.c").write_text(blocks("docs/memory.md", "c")[0] + MAIN)
    includes, sources = [f"-I{wake.path}", f"-I{commands.path}"], wake.sources + commands.sources
    run("gcc", *STRICT, *SANITIZED, *includes, "main.c", *sources, "-lm", cwd=tmp_path)

    def in_turns(*arrays):
        return b"".join(each.tobytes() for turn in zip(*arrays, strict=True) for each in turn)

    inputs = [seeded_inputs(bundle.inputs, 6)[0] for bundle in (wake, commands)]
    expected = [tk.load(bundle)(x) for bundle, x in zip((wake, commands), inputs, strict=True)]
    assert run("./a.out", cwd=tmp_path, input=in_turns(*inputs)) == in_turns(*expected)
    forgetful = np.stack([tk.load(wake)(sample) for sample in inputs[0]])
    assert not np.array_equal(forgetful, expected[0])
