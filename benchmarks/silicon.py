"""Prints the meter's modelled cycles for MLPerf Tiny's published images, beside silicon's."""

import argparse
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from stm32 import CHIPS, Settings
from tqdm import tqdm

from tensorkiln.errors import KilnError

try:
    from emulation import EmulationError, build_hooks
    from intelhex import IntelHexError
    from pricing import price
    from submissions import Image, find_images
except ModuleNotFoundError as absent:
    sys.exit(f"{absent}; run `pip install '.[silicon]'` in Tensorkiln's folder.")

PAGE = Path(__file__).resolve().parents[1] / "docs/silicon.md"
ROUNDS = "v1.1", "v1.2", "v1.3"
SOURCE = "github.com/mlcommons/tiny_results_v1.1, v1.2 and v1.3"
INTRODUCTION = f"""# The meter against silicon

Written by `benchmarks/silicon.py FOLDER --update`, where the folder holds checkouts of
{SOURCE}. It needs the extra `silicon` and `cc`.
[The meter](performance.md).

Bosch and STMicroelectronics published these firmware images with MLPerf Tiny, and measured them on
boards. Each is booted in Unicorn, and the meter prices one inference, from one timestamp to the
next. The ratio is modelled cycles over cycles on silicon, which are the clock over the published
median throughput. None of this is Tensorkiln's code.

- Wait states, prefetch and the caches' settings are what each image writes to the chip's registers.
  The STM32L4R5's flash has two banks unless the system's description says one.
- The modelled inference starts with empty caches and includes formatting a timestamp. It takes no
  interrupts, and no input is loaded for it.
- A miss costs what the core's default hardware says, and a cycle more for each further wait state.
  The meter's rules and the costs of its misses were chosen with these images in view, so other code
  may be further off.
- The builds for measuring energy and the streaming task are left out."""


@dataclass(frozen=True)
class Row:
    image: Image
    settings: Settings | None = None
    modelled: int = 0
    on_silicon: int = 0
    failure: str = ""

    @property
    def ratio(self) -> float:
        return self.modelled / self.on_silicon


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds any of {SOURCE}, at any depth")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--chip", type=str.lower, choices=CHIPS, help="only this one")
    mode("--update", action="store_true", help="rewrite docs/silicon.md")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    images = [i for i in find_images(options.folder) if options.chip in (None, i.chip.name)]
    if not images:
        parser.error(
            f"{options.folder} holds no image by Bosch or ST for "
            f"{options.chip or ', '.join(CHIPS)}; clone any of {SOURCE} into it"
        )
    if options.update and (absent := {*ROUNDS} - {image.round for image in images}):
        parser.error(f"--update needs every round, and {min(absent)} is not in {options.folder}")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            hooks = build_hooks(Path(scratch))
        except KilnError as error:
            sys.exit(str(error))
        rows = [compare(image, hooks) for image in tqdm(images, disable=None, leave=False)]
    print(f"{table(rows)}\n\n{summary(rows)}")
    if all(row.failure for row in rows):
        sys.exit("No image could be compared.")
    if options.update:
        parts = INTRODUCTION, "## Each chip", summary(rows), "## Each image", table(rows)
        PAGE.write_text("\n\n".join(parts) + "\n")


def compare(image: Image, hooks: Path) -> Row:
    try:
        on_silicon = image.cycles_on_silicon()
    except (OSError, ValueError) as error:
        return Row(image, failure=f"No published result: {error}")
    try:
        return Row(image, *price(image, hooks), on_silicon)
    except (EmulationError, IntelHexError) as error:
        return Row(image, on_silicon=on_silicon, failure=f"Does not boot: {error}")
    except KilnError as error:
        return Row(image, on_silicon=on_silicon, failure=f"Not priced: {error}")


def table(rows: list[Row]) -> str:
    lines = [["Chip", "Image", "Flash and caches", "Modelled cycles", "Cycles on silicon", "Ratio"]]
    lines.append([*["---"] * 3, *["--:"] * 3])
    for row in rows:
        on_silicon = f"{row.on_silicon:,}" if row.on_silicon else ""
        if row.failure:
            cells = [" ".join(row.failure.split()), "", on_silicon, ""]
        else:
            cells = [str(row.settings), f"{row.modelled:,}", on_silicon, f"{row.ratio:.3f}"]
        lines.append([row.image.chip.name, row.image.name, *cells])
    return markdown(lines)


def summary(rows: list[Row]) -> str:
    groups = defaultdict(list)
    for row in rows:
        groups[row.image.chip.name, row.image.arithmetic].append(row)
    lines = [["Chip", "Arithmetic", "Images", "Not compared", "Least ratio", "Greatest ratio"]]
    lines.append([*["---"] * 2, *["--:"] * 4])
    for names, group in groups.items():
        ratios = [row.ratio for row in group if not row.failure]
        ends = [f"{end(ratios):.3f}" if ratios else "" for end in (min, max)]
        lines.append([*names, str(len(group)), str(len(group) - len(ratios)), *ends])
    return markdown(lines)


def markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    main()
