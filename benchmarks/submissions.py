"""Finds the firmware images in MLPerf Tiny's published results, and what each took on silicon."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from intelhex import IntelHex
from stm32 import CHIPS, FLASH, Chip

SUBMITTERS = {"bosch": "Bosch", "STMicroelectronics": "ST"}
# ST's code is under a task's whole name, and all results are under its short one.
TASKS = {
    "anomaly_detection": "ad",
    "image_classification": "ic",
    "keyword_spotting": "kws",
    "visual_wake_words": "vww",
}


@dataclass(frozen=True)
class Image:
    path: Path
    chip: Chip
    round: str
    submitter: Path  # the folder that holds code/, results/ and systems/
    system: str
    task: str

    @property
    def name(self) -> str:
        variant = " ".join(re.findall(r"_(float|max_performance|min_ram)", self.system))
        words = SUBMITTERS[self.submitter.name], self.round, f"`{self.task}`", variant
        return " ".join(words).replace("_", " ").strip()

    @property
    def arithmetic(self) -> str:
        return "float" if "float" in self.system else "integer"

    @property
    def single_bank(self) -> bool:
        """An option byte sets this, so the image cannot tell."""
        return "single bank" in self._described("Hardware Notes").lower()

    def cycles_on_silicon(self) -> int:
        megahertz = re.match(r"([\d.]+) *MHz", self._described("Processor(s) Frequencies"))
        if not megahertz:
            raise ValueError(f"{self.system}.json gives no clock")
        results = self.submitter / "results" / self.system / self.task / "performance/results.txt"
        median = re.search(r"Median throughput is +([\d.]+)", results.read_text(errors="replace"))
        if not median or not float(median[1]):
            raise ValueError(f"{results.name} gives no throughput")
        return round(float(megahertz[1]) * 1e6 / float(median[1]))

    def _described(self, key: str) -> str:
        description = self.submitter / "systems" / f"{self.system}.json"
        return str(json.loads(description.read_bytes()).get(key, ""))


def find_images(folder: Path) -> list[Image]:
    images = [
        image
        for closed in sorted(folder.resolve().glob("**/closed"))
        for submitter in SUBMITTERS
        for image in _images_of(closed / submitter)
    ]
    return sorted(images, key=lambda image: ([*CHIPS].index(image.chip.name), image.name))


def _images_of(submitter: Path) -> Iterator[Image]:
    code = submitter / "code"
    for path in sorted([*code.glob("*/*/**/*.bin"), *code.glob("*/*/**/*.hex")]):
        system, task, *_ = path.relative_to(code).parts
        task = TASKS.get(task, task)
        # The builds for energy mark time on a pin, and the streaming task has no `infer`.
        if task not in TASKS.values() or "energy" in path.name.lower():
            continue
        for chip in CHIPS.values():
            if chip.name.removeprefix("stm32") in system.lower():
                yield Image(path, chip, _round(submitter.parents[1]), submitter, system, task)


def _round(checkout: Path) -> str:
    readme = checkout / "README.md"
    title = readme.read_text(errors="replace").partition("\n")[0] if readme.exists() else ""
    version = re.search(r"v\d+\.\d+", f"{title} {checkout.name}")
    return version[0] if version else checkout.name


def read_flash(path: Path) -> bytes:
    if path.suffix == ".hex":
        return bytes(IntelHex(str(path))[FLASH.start : FLASH.stop].tobinstr(start=FLASH.start))
    return path.read_bytes()
