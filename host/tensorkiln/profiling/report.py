"""A profile, as a table and as JSON."""

from dataclasses import dataclass
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from tensorkiln.manifest import Manifest
from tensorkiln.profiling.timers import Times
from tensorkiln.project.project import Project


@dataclass(frozen=True)
class Profile:
    manifest: Manifest
    board: str
    times: Times
    flash: dict[str, int]  # by part

    @property
    def cycles(self) -> int:
        return self.times.total

    @property
    def layers(self) -> list[dict[str, Any]]:
        return [
            {
                **layer,
                "cycles": cycles,
                "share": cycles / max(self.cycles, 1),
                "cycles_per_multiply_add": _each(cycles, layer["multiply_adds"]),
            }
            for layer, cycles in zip(self.manifest["layers"], self.times.layers, strict=True)
        ]

    def seconds(self, mhz: float | None = None) -> float | None:
        """As measured, or else what modelled cycles come to at that clock."""
        hz = mhz * 1e6 if mhz and self.times.source == "modelled" else self.times.hz
        return self.cycles / hz if hz else None

    def to_json(self, mhz: float | None = None) -> dict[str, Any]:
        return {
            "cycles": self.cycles,
            "unit": self.times.unit,
            "source": self.times.source,
            "seconds": self.seconds(mhz),
            "board": self.board,
            "layers": self.layers,
            "flash": self.flash,
            **{key: self.manifest[key] for key in ("name", "cpu", "arena_bytes", "buffers")},
        }

    def rows(self) -> list[list[str]]:
        """With a head, and with totals at the end."""
        work = sum(layer["multiply_adds"] for layer in self.layers)
        total = {
            "name": "in all",
            "kernel": "",
            "cycles": self.cycles,
            "share": 1,
            "multiply_adds": work,
            "cycles_per_multiply_add": _each(self.cycles, work),
            "parameter_bytes": self.flash["parameters"],
            "live_bytes": self.manifest["arena_bytes"],
        }
        unit = self.times.unit.split(",")[0].split(" of ")[0]
        figures = [unit, "share", "multiply-adds", "for each", "weights", "live RAM"]
        return [[*figures, "layer", "kernel", "arithmetic"]] + [
            [
                f"{layer['cycles']:,}",
                f"{layer['share']:.1%}",
                f"{layer['multiply_adds']:,}",
                f"{each:.2f}" if (each := layer["cycles_per_multiply_add"]) else "",
                f"{layer['parameter_bytes']:,}",
                f"{layer['live_bytes']:,}",
                layer["name"],
                layer["kernel"],
                layer.get("arithmetic", ""),
            ]
            for layer in (*self.layers, total)
        ]

    def summary(self, mhz: float | None = None) -> str:
        text = f"{self.manifest['name']} on {self.board}: {self.cycles:,} {self.times.unit}."
        seconds = self.seconds(mhz)
        if self.times.source == "modelled":
            text += f" That is {seconds * 1000:.2f} ms at {mhz:g} MHz." if seconds else ""
            return f"{text} The model leaves out flash wait states and caches."
        if seconds:
            return f"{text} That is {seconds * 1000:.3f} ms."
        return f"{text} Instructions tell no latency." if mhz else text

    def table(self, mhz: float | None = None) -> str:
        rows = [[*row[:6], _shortened(row[6]), row[8], row[7]] for row in self.rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                [*map(str.rjust, row[:6], widths), *map(str.ljust, row[6:], widths[6:])]
            ).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, "", self.summary(mhz)])

    def __str__(self) -> str:
        return self.table()


def flash_by_part(project: Project) -> dict[str, int]:
    bundle = project.bundle
    with project.elf.open("rb") as stream:
        table = ELFFile(stream).get_section_by_name(".symtab")
        symbols = list(table.iter_symbols()) if isinstance(table, SymbolTableSection) else []
    functions = [symbol for symbol in symbols if symbol["st_info"]["type"] == "STT_FUNC"]
    code = sum(f["st_size"] for f in functions if f.name.startswith(f"{bundle.name}_"))
    rest = project.usage.flash - bundle.parameter_bytes - code
    return {"parameters": bundle.parameter_bytes, "kernels": code, "server and libraries": rest}


def _each(cycles: int, multiply_adds: int) -> float | None:
    return cycles / multiply_adds if multiply_adds else None


def _shortened(name: str) -> str:
    """Exporters join the names of all that they fuse. JSON and the page have them whole."""
    return name if len(name) <= 48 else f"{name[:47]}…"
