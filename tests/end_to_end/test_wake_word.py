"""The example: a sound goes through two models in one arena, on an emulated board."""

import shutil
import subprocess

import numpy as np
import soundfile

import tensorkiln as tk
from tests.support import ROOT, STRICT, run
from tests.support.harness import ARM_GCC
from tests.support.optional import only_in_sweep
from tests.support.pages import blocks

EXAMPLE, PAGE = ROOT / "examples/wake_word", "docs/signals.md"


def test_it_prints_the_words_and_only_those(tmp_path):
    for name in ("front_end", "classifier"):
        tk.compile(EXAMPLE / f"{name}.tflite", "cortex-m4").save(tmp_path)
    (tmp_path / "build").mkdir()
    link = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-o", "build/app"]
    run(*ARM_GCC, *STRICT, "-I.", EXAMPLE / "main.c", *tmp_path.glob("*.c"), *link, cwd=tmp_path)
    listen = blocks(PAGE, "bash")[0].splitlines()[-1].split()
    sound = shutil.copy(EXAMPLE / "words.wav", tmp_path)
    assert run(*listen, cwd=tmp_path) == b"hello\nno\nyes\n"

    hiss = np.random.default_rng(0).normal(0, 0.002, 32000)
    soundfile.write(sound, hiss, 16000)
    assert run(*listen, cwd=tmp_path) == b""
    soundfile.write(sound, hiss, 8000)
    done = subprocess.run(listen, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "16 kHz" in done.stderr


@only_in_sweep
def test_the_commands_of_its_page(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "examples/wake_word")
    words, verdict = (
        run("sh", "-ec", each, cwd=tmp_path).decode() for each in blocks(PAGE, "bash")
    )
    assert [words] == blocks(PAGE, "text")
    assert "agrees with TensorFlow Lite Micro on 185 sample(s)" in verdict
    assert "bit for bit; 185 distinct" in verdict
