import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import ROOT, STRICT, run
from tests.support.onnx_models import onnx_model

RPC = ROOT / "firmware/rpc"


def whole_session():
    """In the fuzzer's own record format, so that it starts from every call having succeeded."""

    def request(kind, function, *words, data=b""):
        record = struct.pack(f"<BB{len(words)}h", kind | len(words) << 2, 16 | function, *words)
        return bytes([len(record + data) // 2]) + record + data

    calls = [(0, 0, 99), (2,), (4, 1, 0, 448), (6, 0, 0, 12), (3, 2), (5,), (7,)]
    pieces = [(0, 0, 12), (1, 0, 440), (1, 440, 80)]
    writes = [request(2, 1, index, offset, data=bytes(size)) for index, offset, size in pieces]
    return b"".join([request(1, 0), *writes, *(request(2, *call) for call in calls)])


def test_fuzzing_finds_nothing(tmp_path):
    """KILN_FUZZ_SECONDS makes it a long run."""
    graph = "(float[3] a, float[130] b) => (float[3] c, float[130] d) { c = Add(a, w) d = Neg(b) }"
    model = onnx_model(tmp_path / "m.onnx", graph, w=np.ones(3, "f4"))
    project = tk.build(model, "host")
    sources = [*RPC.glob("*.c"), project.path / "main.c", *project.bundle.sources]
    flags = ["-g", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    includes = [f"-I{RPC}", f"-I{project.bundle.path}", "-Dmain=firmware_main"]
    fuzzer = Path(__file__).with_name("fuzz_server.c")
    run("clang", *flags, *includes, fuzzer, *sources, "-o", "fuzz", cwd=tmp_path)

    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/session").write_bytes(whole_session())
    seconds = os.environ.get("KILN_FUZZ_SECONDS")
    effort = f"-max_total_time={seconds}" if seconds else "-seed=1 -runs=10000"
    log = run(
        "sh",
        "-c",
        f"./fuzz corpus {effort} -len_control=0 -max_len=2000 -print_coverage=1 2>&1",
        cwd=tmp_path,
    ).decode()
    print(*re.findall(r"^Done .*", log, re.M))
    reached = set(re.findall(r"^COVERED_FUNC: .* (\w+) /", log, re.M))
    assert {"kiln_call_write_input", "kiln_call_read_output", "m_run"} <= reached


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_server_is_strict_c99(compiler):
    run(compiler, *STRICT, "-pedantic", "-fsyntax-only", *RPC.glob("*.c"))


def test_the_library_builds_alone(tmp_path):
    run("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", "-DTENSORKILN_PORT=posix.c")
    run("cmake", "--build", tmp_path)
    assert b" T kiln_port_read" in run("nm", tmp_path / "libtensorkiln_rpc.a")
