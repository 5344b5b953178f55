"""benchmarks/silicon.py, on images whose cost is known and on the published ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, assert_refused, run

for package in ("capstone", "intelhex", "unicorn"):
    pytest.importorskip(package, reason="it comes with the extra `silicon`")

TURNS = 10_000
CACHES_ON = 0x600
# Arm's timings for a Cortex-M4: a cycle for each add and for the count, and three for the branch.
ADDS, CYCLES_OF_ADDS = "adds r3, #1; adds r3, #1", 6 * TURNS
READS = "ldr r3, [%1]; adds %1, #8"


def silicon(*arguments):
    command = [sys.executable, ROOT / "benchmarks/silicon.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=800)


def tables(done):
    assert done.returncode == 0, done.stderr
    for text in done.stdout.strip().split("\n\n"):
        heads, _, *rows = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()
        )
        yield [dict(zip(heads, row, strict=True)) for row in rows]


def submit(checkout, submitter, system, path, cycles=CYCLES_OF_ADDS, notes=""):
    """Writes a system's description and a task's result, and returns where its image goes."""
    folder = checkout / "closed" / submitter
    task = path.split("/")[0].replace("keyword_spotting", "kws")
    description = {"Processor(s) Frequencies": "120 MHz", "Hardware Notes": notes}
    files = {
        f"systems/{system}.json": json.dumps(description),
        f"results/{system}/{task}/performance/results.txt": (
            f"Throughput: 1.0 inf./sec.\nMedian throughput is   {120e6 / cycles:.3f} inf./sec.\n"
        ),
        f"code/{system}/{path}": "",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "code" / system / path


def build(image, body, wait_states=0, by_interrupt=False):
    elf, source = image.with_suffix(".elf"), Path(__file__).with_name("silicon_firmware.c")
    flags = "-mcpu=cortex-m4 -O2 -nostdlib -ereset -Ttext=0x8000200"
    macros = {"TURNS": TURNS, "BODY": f'"{body}"', "ACR": CACHES_ON | wait_states}
    macros["BY_INTERRUPT"] = int(by_interrupt)
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    vectors = "-Wl,--section-start=.vectors=0x8000000"
    run("arm-none-eabi-gcc", *flags.split(), vectors, *defines, source, "-o", elf)
    run("arm-none-eabi-objcopy", "-O", "ihex" if image.suffix == ".hex" else "binary", elf, image)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    top = tmp_path_factory.mktemp("results")
    checkout = top / "some/where"
    checkout.mkdir(parents=True)
    (checkout / "README.md").write_text("# MLPerf Tiny v1.2 results\n")
    bosch = checkout, "bosch", "NUCLEO_L4R5ZI_int8"
    build(submit(*bosch, "ad/a.bin"), ADDS, by_interrupt=True)
    build(submit(*bosch, "ic/a.bin", cycles=4 * CYCLES_OF_ADDS), READS)
    build(submit(*bosch, "kws/Release/a.bin"), READS, wait_states=5)
    submit(*bosch, "vww/a.bin").write_bytes(b"no firmware")
    floats = checkout, "bosch", "NUCLEO_L4R5ZI_float"
    build(submit(*floats, "ad/a.bin"), "subs %0, #1; cmp r3, r3; it eq; ldreq r3, [%1]")
    st = checkout, "STMicroelectronics", "NUCLEO_L4R5ZI"
    submit(*st, "keyword_spotting/a_Energy.hex")
    build(submit(*st, "keyword_spotting/a.hex", notes="Single Bank Mode"), READS, wait_states=5)
    return top


@pytest.fixture(scope="module")
def report(folder):
    rows, summary = tables(silicon(folder))
    assert len(rows) == 6
    return {row["Image"].replace("v1.2 ", "").replace("`", ""): row for row in rows}, summary


def modelled(report, image):
    return int(report[0][image]["Modelled cycles"].replace(",", ""))


def test_a_loop_of_known_cost(report):
    row = report[0]["Bosch ad"]
    assert modelled(report, "Bosch ad") == pytest.approx(CYCLES_OF_ADDS, abs=50)
    assert row["Cycles on silicon"] == f"{CYCLES_OF_ADDS:,}"
    assert float(row["Ratio"]) == pytest.approx(1, abs=0.002)


def test_wait_states_come_from_the_image_and_banks_from_its_description(report):
    unhindered = modelled(report, "Bosch ic")
    assert modelled(report, "Bosch kws") - unhindered == pytest.approx(5 * TURNS, rel=0.01)
    assert modelled(report, "ST kws") - unhindered == pytest.approx(5 * TURNS / 2, rel=0.01)


def test_a_load_in_an_it_block_does_not_derail_the_emulator(report):
    """If the condition outlived its block, the loop's first count would be skipped."""
    assert 8 <= round(modelled(report, "Bosch ad float") / (TURNS / 2)) <= 9


def test_an_image_that_does_not_boot_is_listed(report):
    row = report[0]["Bosch vww"]
    assert row["Flash and caches"].startswith("Does not boot")
    assert row["Ratio"] == ""


def test_the_summary_keeps_float_apart(report):
    rows, (integer, floats) = report
    assert list(integer.values()) == [
        *("stm32l4r5", "integer", "5", "1"),
        *(rows["Bosch ic"]["Ratio"], rows["Bosch kws"]["Ratio"]),
    ]
    assert list(floats.values())[1:] == ["float", "1", "0", *[rows["Bosch ad float"]["Ratio"]] * 2]


def test_refusals(folder, tmp_path):
    assert_refused(silicon(tmp_path), "holds no image", "tiny_results")
    assert_refused(silicon(folder, "--chip", "STM32U575"), "holds no image", "for stm32u575;")
    assert_refused(silicon(folder, "--update"), "v1.1 is not in")


@pytest.mark.skipif(
    not os.environ.get("KILN_MLPERF_RESULTS"),
    reason="set KILN_MLPERF_RESULTS to a folder of MLPerf Tiny's results; see docs/silicon.md",
)
def test_the_published_images_boot_and_the_meter_is_within_a_tenth():
    rows, _ = tables(silicon(os.environ["KILN_MLPERF_RESULTS"]))
    assert [row for row in rows if not 0.9 <= float(row["Ratio"] or 0) <= 1.1] == []
