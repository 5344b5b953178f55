"""Profiling and tuning for a real board with --emulate, which needs neither it nor Zephyr."""

import json
import os
import shutil

import pytest

import tensorkiln as tk
from tensorkiln import errors
from tensorkiln.meter import measure
from tests.support import DIGITS, ROOT, kiln
from tests.support.networks import NETWORKS


@pytest.fixture(autouse=True)
def without_zephyr(monkeypatch):
    monkeypatch.delitem(os.environ, "ZEPHYR_BASE", raising=False)


@pytest.mark.parametrize(
    ("board", "mhz"),
    [("stm32l4r5", 120), ("nucleo_l4r5zi", 80), ("stm32u575", 160), ("stm32h7a3", 280)],
)
def test_waiting_is_shown_apart_from_work(board, mhz, tmp_path):
    found = tk.profile(DIGITS, board, emulate=True)
    fields = found.to_json()
    assert fields["source"] == "modelled"
    assert fields["seconds"] == pytest.approx(found.cycles / mhz / 1e6)
    for layer in fields["layers"]:
        assert layer["work"] > 0 < layer["waiting"] == layer["cycles"] - layer["work"]
    assert str(found).split()[:4] == ["modelled", "cycles", "work", "waiting"]
    assert f"ms at {mhz} MHz" in str(found)


@pytest.mark.parametrize(
    ("board", "cpu"),
    [("stm32l4r5", "cortex-m4"), ("stm32u575", "cortex-m33"), ("stm32h7a3", "cortex-m7")],
)
def test_each_chip_is_the_default_for_its_core(tmp_path, board, cpu):
    page = tmp_path / "p.html"
    done = kiln("profile", DIGITS, "--board", board, "--emulate", "--json", "--html", page)
    assert json.loads(done.stdout)["cycles"] == measure(tk.compile(DIGITS, cpu)).cycles
    assert "waiting for flash" in page.read_text()


def test_a_core_with_no_cycle_model_says_so():
    found = tk.profile(DIGITS, "qemu-rv32")
    assert (found.times.source, found.seconds()) == ("instructions", None)
    assert "no cycle model for rv32imc" in str(found)


def test_a_core_that_takes_the_nearest_model_says_so(tmp_path):
    assert "no model of a cortex-m0," in str(tk.profile(DIGITS, "microbit", emulate=True))
    text = (ROOT / "boards/stm32u575.toml").read_text().replace("cortex-m33", "cortex-m85")
    (board := tmp_path / "mine.toml").write_text(text)
    assert "modelled cycles of a cortex-m55" in str(tk.profile(DIGITS, board, emulate=True))


def test_inspect_tells_roughly_what_the_meter_does(tmp_path):
    model = NETWORKS["perceptron"]().save(tmp_path / "m.tflite")
    seconds = json.loads(kiln("inspect", model, "--json").stdout)["seconds"]
    assert "qemu-m4" not in seconds
    for board in "stm32h7a3", "stm32u575", "rpi_pico":
        modelled = tk.profile(model, board, emulate=True).seconds()
        assert seconds[board] == pytest.approx(modelled, rel=0.2)


def test_a_file_of_instructions_is_used_but_not_resumed(tmp_path):
    stored = ROOT / "tests/released/stored"
    model, file = stored / "network.tflite", shutil.copy(stored / "tuning-qemu-m55.json", tmp_path)
    with pytest.raises(errors.InputError, match=r"holds instructions.*cannot be compared"):
        tk.tune(model, "qemu-m55", file, trials=99, callbacks=[])
    result = tk.tune(model, "qemu-m55", tmp_path / "new.json", trials=1, callbacks=[], tuning=file)
    assert result.unit == "modelled cycles"


def test_tuning_searches_against_the_same_model(tmp_path):
    file = tmp_path / "t.json"
    result = tk.tune(DIGITS, "nrf52840dk", file, trials=2, emulate=True, callbacks=[])
    assert result.cycles == tk.profile(DIGITS, "nrf52840dk", emulate=True, tuning=file).cycles
    file.write_text(file.read_text().replace("modelled cycles", "cycles, measured on hardware"))
    with pytest.raises(errors.InputError, match="holds cycles, measured on hardware"):
        tk.tune(DIGITS, "nrf52840dk", file, trials=3, emulate=True, callbacks=[])
