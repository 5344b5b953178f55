import json
import re
from dataclasses import replace

import pytest

import tensorkiln as tk
from tensorkiln.compiler import trials
from tensorkiln.compiler.kernels import catalog_for
from tensorkiln.errors import InputError
from tensorkiln.meter import measure
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options
from tensorkiln.support.folders import write_folder
from tensorkiln.tuning import search
from tensorkiln.tuning_file import TaskRecord, TuningFile
from tests.support import DIGITS, assert_refused, kiln
from tests.support.networks import Network
from tests.support.optional import only_in_sweep, with_sweep
from tests.support.tflite_models import NONE


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    n = Network(1, 12, 10, 5)
    n.dense(n.conv(n.depthwise(n.conv(n.input, 16, 3)), 24, 3, 2), 6, NONE)
    return n.model.save(tmp_path_factory.mktemp("tune") / "net.tflite")


@pytest.fixture(scope="module")
def tuned(model):
    path = model.with_name("tuned.json")
    done = kiln("tune", model, "--board", "qemu-m3", "--trials", "20", "-o", path, "--json")
    assert done.returncode == 0, done.stderr
    return path, json.loads(done.stdout), done.stderr


def measured(path):
    return {
        (name, schedule): result
        for name, task in TuningFile.read(path).tasks.items()
        for schedule, result in task.trials.items()
        if schedule != task.start and not str(result).startswith("not run")
    }


def test_the_file_gives_what_the_search_reported(model, tuned):
    path, result, table = tuned
    assert len(measured(path)) == result["trials"] == 20
    assert result["cycles"] <= result["start_cycles"] == tk.profile(model, "qemu-m3").cycles
    assert tk.profile(model, "qemu-m3", tuning=path).cycles == result["cycles"]
    assert "20 of 20 trials" in table
    *_, (trials_so_far, estimate, unit) = (
        x.split("\t") for x in path.with_suffix(".json.log").read_text().splitlines()
    )
    assert (trials_so_far, unit) == ("20", "modelled cycles")
    assert int(estimate) == pytest.approx(result["cycles"], rel=0.01)
    assert kiln("verify", model, "--board", "qemu-m3", "--tuning", path).returncode == 0


@only_in_sweep
def test_an_interrupted_search_resumes(model, tmp_path):
    def interrupt(progress):
        if progress.trials:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tk.tune(model, "qemu-m4", path := tmp_path / "t.json", trials=24, callbacks=[interrupt])
    before, seen = measured(path), []
    tk.tune(model, "qemu-m4", path, trials=24, callbacks=[seen.append])
    assert len(before) == 16
    assert [progress.trials for progress in seen] == [24]
    assert before.items() < measured(path).items()
    assert list(tmp_path.iterdir()) == [path]


@only_in_sweep
def test_it_recovers_from_the_poorest_schedules(model, tmp_path):
    file = ModelFile.read(model)
    records = TuningFile(cpu="cortex-m4", board="qemu-m4", model="net", model_id=file.id)
    options = Options.resolve(file, "cortex-m4", hardware={"flash_wait_states": 0})
    for task in trials.find_tasks(file, options):
        poorest = max(task.candidates.values(), key=lambda each: each.cycles).key
        records.tasks[task.name] = TaskRecord(start=poorest, best=poorest)
    records.save(poor := tmp_path / "poor.json")
    result = tk.tune(model, "qemu-m4", tmp_path / "t.json", trials=16, callbacks=[], tuning=poor)
    default = tk.profile(model, "qemu-m4").cycles
    assert result.start_cycles > 2 * default
    assert result.cycles < 1.05 * default


def test_a_wrong_kernel_is_thrown_out(model, tmp_path, monkeypatch):
    def with_wrong_kernels(*arguments):
        tasks = trials.find_tasks(*arguments)
        for task in tasks:
            layer = replace(task.step.layer, bias=task.step.layer.bias + 500)
            space = catalog_for(arguments[1]).every(layer)
            task.candidates |= {c.key: c for c in space if c.key != task.default}
        return tasks

    monkeypatch.setattr(search, "find_tasks", with_wrong_kernels)
    tk.tune(model, "qemu-m3", path := tmp_path / "t.json", trials=8, callbacks=[])
    assert set(measured(path).values()) == {"its output differs"}
    assert all(task.best == task.start for task in TuningFile.read(path).tasks.values())


def test_the_ram_limit_holds(model, tmp_path):
    least = tk.compile(model, "cortex-m4", optimize="ram").arena_bytes
    tk.tune(model, "qemu-m4", path := tmp_path / "t.json", trials=8, callbacks=[], ram_limit=least)
    assert "breaks the RAM limit" in path.read_text()
    assert tk.compile(model, "cortex-m4", ram_limit=least, tuning=path).arena_bytes <= least


def test_records_for_another_core_or_model(model, tuned, tmp_path):
    path = tuned[0]
    with pytest.warns(UserWarning, match="another core, cortex-m3"):
        assert tk.compile(model, "cortex-m4", tuning=path) == tk.compile(model, "cortex-m4")
    done = kiln("compile", DIGITS, "--cpu", "cortex-m3", "--tuning", path, "-o", tmp_path / "b")
    assert (done.returncode, "another model" in done.stderr) == (0, True)
    before = path.read_bytes()
    assert_refused(kiln("tune", DIGITS, "--board", "qemu-m3", "-o", path), "another model or board")
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("{}", "damaged"),
        ('{"format": 9}', "upgrade"),
        ('{"format": 1}', "`cpu` is wrong or missing"),
    ],
)
def test_a_wrong_file(model, tmp_path, text, phrase):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(InputError, match=phrase):
        tk.compile(model, tuning=path)
    assert_refused(kiln("tune", model, "--board", "qemu-m3", "-o", path), "will not overwrite")


@pytest.mark.parametrize(
    "cpu", with_sweep(["cortex-m4", "cortex-m55"], ["cortex-m0plus", "rv32imc"])
)
def test_every_candidate_gives_the_same_output(tmp_path, cpu):
    n = Network(1, 5, 7, 19)
    n.depthwise(n.conv(n.input, 16, 3, activation=NONE))
    file = ModelFile.read(n.model.save(tmp_path / "m.tflite"))
    options = Options.resolve(file, cpu, hardware={"flash_wait_states": 3, "cache_bytes": 4096})
    for task in trials.find_tasks(file, options):
        schedules = [s for s in task.candidates if not re.search(r"unroll=(?!0.25)|passes=[^2]", s)]
        write_folder(tmp_path / "b", trials.trial_files([(task, s) for s in schedules], options))
        sums = measure(tk.Bundle.open(tmp_path / "b")).outputs[0][0, :, 0]
        assert len(sums) > 2
        assert {s for s, total in zip(schedules, sums, strict=True) if total != sums[0]} == set()


def test_schedules_of_the_first_format_get_their_keys(tmp_path):
    keys = {
        "SMLAD on bytes, 1 pixel(s) by 6 filter(s)": "smlad-bytes filters=6",
        "VMLADAV, 3 pixel(s) by 4 filter(s), ungrouped": "vmladav-ungrouped pixels=3 filters=4",
        "SMLAD, 3 pixel(s) by 2 filter(s), in 4 passes, 0.5 times the unrolling": (
            "smlad pixels=3 filters=2 passes=4 unroll=0.5"
        ),
        "portable, 4 pixel(s) of a channel": "portable-rows pixels=4",
        "SMLAD, 4 channels by 2 taps": "smlad-rows",
    }
    first, *_, last = keys
    task = {"start": first, "best": last, "trials": dict.fromkeys(keys, 7)}
    fields = {"format": 1, "cpu": "cortex-m4", "board": "b", "model": "m", "model_id": "0"}
    (path := tmp_path / "t.json").write_text(json.dumps(fields | {"tasks": {"a planar": task}}))
    trials = dict.fromkeys(keys.values(), 7)
    expected = TaskRecord(start=keys[first], best=keys[last], trials=trials)
    assert TuningFile.read(path).tasks == {"a": expected}
