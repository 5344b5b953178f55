"""Writes stored/. Run it with the `host` folder of commit 2b4c153 as PYTHONPATH, never a later one.

The TOML files, budgets.py and network.tflite there are its inputs. Two files are from commit
08873fe: `record_tuning` wrote tuning-2-qemu-m4.json and its picks, and digits_params.bin is from
`kiln compile digits.tflite --cpu generic --updatable`.
"""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import interface
import numpy as np

import tensorkiln as tk
from tensorkiln.boards import find_board
from tensorkiln.hil.hardware_map import HardwareMap

STORED = Path(__file__).with_name("stored").resolve()
ROOT = STORED.parents[2]
PROMISED_DOCS = "08873fe"  # the commit whose docs a program may rely on
DIGITS = ROOT / "examples/digits/digits.tflite"
NETWORK = STORED / "network.tflite"
CLIENT = "__init__ api batches bundle cache cpus errors folders hardware model_file options "
CLIENT += "progress resources tensors"


def write_json(name, value):
    lines = (f" {json.dumps(key)}: {json.dumps(each, default=str)}" for key, each in value.items())
    (STORED / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def documented(described):
    """Without the members that the user docs do not show as code, which may change freely."""
    pages = ["README.md", "docs/*.md", ":!docs/architecture.md", ":!docs/contributing.md"]
    command = ["git", "grep", "-hoIE", r"`[^`]+`|\.\w+", PROMISED_DOCS, "--", *pages, "examples"]
    code = subprocess.check_output(command, cwd=ROOT, text=True)
    shown, kept = set(re.findall(r"\w+", code)), {}
    for path, entry in described.items():
        name = path.partition(":")[2]
        if name and "members" in entry:
            kept[path] = {"members": [member for member in entry["members"] if member in shown]}
        elif "." not in name or name.partition(".")[2] in shown:
            kept[path] = entry
    return kept


def record_archive(scratch):
    """The client's own code, a bundle, and a project less the map file, which names paths."""
    package, client = Path(tk.__file__).parent, scratch / "client/tensorkiln"
    shutil.copytree(package / "rpc", client / "rpc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in CLIENT.split():
        shutil.copy(package / f"{name}.py", client)
    tk.compile(DIGITS, "generic", output=scratch / "bundle", microtvm=True)
    functions = [STORED.parents[1] / "support/test_calls.c"]
    with tempfile.TemporaryDirectory() as built:
        project = tk.build(DIGITS, STORED / "desk.toml", functions=functions, output=built)
        project = replace(project, files=[n for n in project.files if n != "firmware.map"])
        project.record()
        project.save(scratch / "project")

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(STORED / "folders.tar.xz", "w:xz") as archive:
        for name in ("bundle", "client", "project"):
            archive.add(scratch / name, name, filter=anonymous)


def record_tuning(board, scratch):
    """The kernels that the file picks, and those that it picks if other trials are made best."""
    path, picks = STORED / f"tuning-{board}.json", []
    path.unlink(missing_ok=True)
    tk.tune(NETWORK, board, path, trials=32, callbacks=[])
    fields = json.loads(path.read_text())
    for place in (None, 0.5, 1):
        for task in fields["tasks"].values() if place else ():
            timed = {name: each for name, each in task["trials"].items() if isinstance(each, int)}
            task["best"] = sorted(timed, key=timed.get)[int(place * (len(timed) - 1))]
        (scratch / "picked.json").write_text(json.dumps(fields))
        layers = tk.compile(NETWORK, fields["cpu"], tuning=scratch / "picked.json").manifest[
            "layers"
        ]
        picks.append(
            {
                "best": {name: task["best"] for name, task in fields["tasks"].items()},
                "kernels": [layer["kernel"] for layer in layers if layer["multiply_adds"]],
            }
        )
    return picks


def record_baseline(scratch):
    for path in (DIGITS, NETWORK, STORED / "budgets.py", STORED / "tuning-qemu-m4.json"):
        shutil.copy(path, scratch)
    pytest = [sys.executable, "-m", "pytest", "budgets.py", "--kiln-board=qemu-m4"]
    subprocess.run([*pytest, "--kiln-update-baseline"], cwd=scratch, check=True)
    shutil.copy(scratch / "baseline.json", STORED)


def record_all(scratch):
    write_json("interface.json", documented(interface.describe()))
    record_archive(scratch)
    boards = ("qemu-m0", "qemu-m4", "qemu-m55", "qemu-rv32")
    write_json("picks.json", {board: record_tuning(board, scratch) for board in boards})
    record_baseline(scratch)
    read = {name: find_board(STORED / name).model_dump() for name in ("chip.toml", "desk.toml")}
    read["rig.toml"] = HardwareMap.read(STORED / "rig.toml", tk.KilnError).model_dump()
    read["scores"] = tk.load(DIGITS)(np.load(DIGITS.with_name("seven.npy"))).tolist()
    write_json("readings.json", read)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record_all(Path(folder))
