"""Rewrites the tables of options in docs/reference.md from their declarations."""

import re
from pathlib import Path

from tensorkiln.board_options import BuildOptions, ConnectionOptions
from tensorkiln.datafiles import Conversion
from tensorkiln.evaluation.options import Scoring
from tensorkiln.options import Options
from tensorkiln.quantization.options import Quantizing
from tensorkiln.support.keywords import Option, declared

PAGE = Path(__file__).resolve().parents[1] / "docs/reference.md"
GROUPS = {
    "Compiling": Options,
    "Building": BuildOptions,
    "Connecting": ConnectionOptions,
    "Data": Conversion,
    "Scoring": Scoring,
    "Quantizing": Quantizing,
}


def row(keyword: str, option: Option) -> str:
    value = option.argument.get("metavar") or r"\|".join(
        map(str, option.argument.get("choices", ()))
    )
    flag = option.flag_for(keyword)
    usage = f"`{' '.join(filter(None, [flag, value]))}`" if flag else ""
    link = f" [More]({option.page})." if option.page else ""
    return f"| {usage} | `{keyword}` | {option.help}{link} |"


def with_tables(text: str) -> str:
    lines = [""]
    for title, group in GROUPS.items():
        rows = [row(keyword, option) for keyword, option in declared(group).items()]
        lines += [f"| {title} | Keyword | |", "|---|---|---|", *rows, ""]
    tables = r"(?s)(?<=writes these tables. -->\n).*(?=<!-- End of the tables)"
    return re.sub(tables, lambda _: "\n".join(lines) + "\n", text)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
