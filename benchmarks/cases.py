"""What the benchmarks measure, and the peer's figures for it."""

import csv
import functools
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from tests.support.networks import NETWORKS  # noqa: E402

MLPERF_TINY = ("kws_int8", "resnet_int8", "vww_int8", "ad01_int8")
CORES = ("cortex-m4", "cortex-m55", "cortex-m3", "cortex-m0plus", "rv32imc")
CHIP = "stm32l4r5"  # a Cortex-M4 with its flash, which is what `--cpu cortex-m4` assumes
# The best closed engines on that chip's silicon, in MLPerf Tiny v1.1 and v1.2.
RECORD = dict(zip(MLPERF_TINY, (5.18e6, 19.8e6, 10.7e6, 0.486e6), strict=True))
BEYOND_MLPERF = """micro_speech_quantized person_detect micro_kws_m_int8 okay_nabu_v2 rnnoise_int8
    trained_lstm_int8 resnet_int16 lstm_cell_int16 segmenter_int8""".split()
OTHER_KINDS = """transformer_int8 transformer_qdq.onnx transformer_float yolo_int8 yolo_qdq.onnx
    segmenter_qdq.onnx upsample_by_8_int8 log_mel log_mel.onnx audio_preprocessor_int8""".split()
QUANTIZERS = """float.onnx torch_fake_quant.onnx torch_converted.onnx uint8_weights.onnx
    int4_weights.onnx int16 int16.onnx dynamic.onnx""".split()
FLOAT_ONNX = ("mnist-8", "micro_kws_m_fp32", "cnn_float", "tcn_float")


def models_folder() -> Path:
    return Path(os.environ.get("KILN_MODELS") or HERE.parents[1] / "shared")


@dataclass(frozen=True)
class Case:
    model: str  # a seeded network, or a file's name, for TFLite without its suffix
    cpu: str
    options: str = ""  # of `kiln compile`, or the name of another compiler

    def __str__(self) -> str:
        return f"{self.cpu} {self.model} {self.options}".strip()

    @property
    def core(self) -> str:
        return "cortex-m4" if self.cpu == CHIP else self.cpu

    @property
    def is_available(self) -> bool:
        return self.model in NETWORKS or bool(self._files())

    def path(self) -> Path:
        if self.model in NETWORKS:
            path: Path = NETWORKS[self.model]().save(Path(_scratch().name, f"{self.model}.tflite"))
            return path
        return self._files()[0]

    @property
    def peer(self) -> dict[str, int] | None:
        return _peer().get((self.cpu, self.model))

    def _files(self) -> list[Path]:
        suffix = ".onnx" if self.model in FLOAT_ONNX else Path(self.model).suffix or ".tflite"
        return sorted(models_folder().rglob(Path(self.model).stem + suffix))


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@functools.cache
def _peer() -> dict[tuple[str, str], dict[str, int]]:
    tables = [HERE / "peer.csv", *models_folder().rglob("tflm-cmsis-nn.csv")]
    return {
        (row.pop("cpu"), row.pop("model")): {name: int(value) for name, value in row.items()}
        for table in tables
        for row in csv.DictReader(table.read_text().splitlines())
    }


RIVAL, LEAST_RAM = "emx-onnx-cgen", "--optimize ram"
PRODUCT_OPTIONS = ("--slice 200000", "--updatable")
KEYWORDS: dict[str, dict[str, Any]] = {
    LEAST_RAM: {"optimize": "ram"},
    "--keep-dead-channels": {"keep_dead_channels": True},
    "--slice 200000": {"slice": 200_000},
    "--updatable": {"updatable": True},
}
# Each group gets a geometric mean.
GROUPS = {
    f"MLPerf Tiny on {CHIP}": [Case(model, CHIP) for model in MLPERF_TINY],
    f"Other real models on {CHIP}": [Case(model, CHIP) for model in BEYOND_MLPERF],
    **{f"MLPerf Tiny on {cpu}": [Case(model, cpu) for model in MLPERF_TINY] for cpu in CORES},
    "MLPerf Tiny for RAM": [Case(model, CHIP, LEAST_RAM) for model in MLPERF_TINY],
    "Float on cortex-m4": [Case(model, "cortex-m4") for model in ("resnet_fp32", "ad01_fp32")],
    **{f"Other shapes on {cpu}": [Case(model, cpu) for model in NETWORKS] for cpu in CORES[:2]},
    "Other shapes for RAM": [Case(model, "cortex-m4", LEAST_RAM) for model in NETWORKS],
}
SINGLES = [
    *(Case(model, CHIP) for model in NETWORKS),
    *(Case(model, "cortex-m4") for model in OTHER_KINDS + QUANTIZERS),
    *(Case("vww_int8", cpu, "--keep-dead-channels") for cpu in (CHIP, *CORES[1:])),
    *(Case(model, CHIP, option) for option in PRODUCT_OPTIONS for model in MLPERF_TINY),
    *(Case(model, "cortex-m4", compiler) for model in FLOAT_ONNX for compiler in ("", RIVAL)),
]


def is_quick(case: Case) -> bool:
    """Whether `scripts/check` has time for it. Each core and each kind of model is among those."""
    if case.options:
        return case.options == LEAST_RAM and case.model in ("kws_int8", "odd_channels")
    is_twin = case.model in (
        "person_detect",
        "resnet_fp32",
        "segmenter_int8",
        "yolo_int8",
        "log_mel.onnx",
    )
    has_chip_row = case.model in NETWORKS or case.model in MLPERF_TINY
    return not is_twin and (case.cpu == CHIP or not has_chip_row or case.model == "kws_int8")
