"""Profiling and tuning for a real board with --emulate, which needs neither it nor Zephyr."""

import json
import os

import pytest

import tensorkiln as tk
from tensorkiln import errors
from tensorkiln.meter import measure
from tests.support import DIGITS, kiln


@pytest.fixture(autouse=True)
def without_zephyr(monkeypatch):
    monkeypatch.delitem(os.environ, "ZEPHYR_BASE", raising=False)


@pytest.mark.parametrize(("board", "mhz"), [("stm32l4r5", 120), ("nucleo_l4r5zi", 80)])
def test_waiting_is_shown_apart_from_work(board, mhz, tmp_path):
    found = tk.profile(DIGITS, board, emulate=True)
    fields = found.to_json()
    assert fields["source"] == "modelled"
    assert fields["seconds"] == pytest.approx(found.cycles / mhz / 1e6)
    for layer in fields["layers"]:
        assert layer["work"] > 0 < layer["waiting"] == layer["cycles"] - layer["work"]
    assert str(found).split()[:4] == ["modelled", "cycles", "work", "waiting"]
    assert f"ms at {mhz} MHz" in str(found)


def test_the_stm32l4r5_is_the_default_cortex_m4(tmp_path):
    page = tmp_path / "p.html"
    done = kiln("profile", DIGITS, "--board", "stm32l4r5", "--emulate", "--json", "--html", page)
    assert json.loads(done.stdout)["cycles"] == measure(tk.compile(DIGITS, "cortex-m4")).cycles
    assert "waiting for flash" in page.read_text()


def test_a_core_with_no_cycle_model_says_so():
    found = tk.profile(DIGITS, "nucleo_f746zg", emulate=True)
    assert (found.times.source, found.seconds()) == ("instructions", None)
    assert "no cycle model for cortex-m7" in str(found)


def test_tuning_searches_against_the_same_model(tmp_path):
    file = tmp_path / "t.json"
    result = tk.tune(DIGITS, "nrf52840dk", file, trials=2, emulate=True, callbacks=[])
    assert result.cycles == tk.profile(DIGITS, "nrf52840dk", emulate=True, tuning=file).cycles
    file.write_text(file.read_text().replace("modelled cycles", "cycles, measured on hardware"))
    with pytest.raises(errors.InputError, match="holds cycles, measured on hardware"):
        tk.tune(DIGITS, "nrf52840dk", file, trials=3, emulate=True, callbacks=[])
