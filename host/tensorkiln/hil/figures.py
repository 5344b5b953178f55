"""The numbers that tests report, each with where it comes from."""

from dataclasses import dataclass

from tensorkiln.rpc.description import SOURCES, Timing

FROM_THE_IMAGE = "read from the image"
_LABELS_AND_FORMATS = {
    "ram": ("RAM", "{:,.0f} bytes"),
    "flash": ("flash", "{:,.0f} bytes"),
    "instructions": ("latency", "{:,.0f} instructions"),
    "milliseconds": ("latency", "{:,.3f} ms"),
    "accuracy": ("accuracy", "{:.2%}"),
}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    source: str

    @classmethod
    def latency(cls, timing: Timing) -> "Figure":
        if timing.seconds is not None:
            return cls("milliseconds", round(timing.seconds * 1000, 6), SOURCES[timing.source])
        return cls("instructions", timing.instructions or 0, SOURCES[timing.source])

    @property
    def label(self) -> str:
        return _LABELS_AND_FORMATS[self.name][0]

    @property
    def text(self) -> str:
        return self.spell(self.value)

    @property
    def badness(self) -> float:
        return -self.value if self.name == "accuracy" else self.value

    def spell(self, value: float) -> str:
        return _LABELS_AND_FORMATS[self.name][1].format(value)

    def is_worse_than(self, limit: float, tolerance: float = 0) -> bool:
        if self.name == "accuracy":
            return self.value < limit * (1 - tolerance)
        return self.value > limit * (1 + tolerance)

    def against(self, what: str, limit: float) -> str:
        change = f", {self.value / limit - 1:+.1%}" if limit else ""
        return f"{self.label} is {self.text} ({self.source}); {what} is {self.spell(limit)}{change}"
