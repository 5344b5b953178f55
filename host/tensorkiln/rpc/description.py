"""What a device says about itself, and about the time that a run took."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from tensorkiln.errors import DeviceError
from tensorkiln.rpc.frames import PROTOCOL_VERSION
from tensorkiln.tensors import TensorSpec

Source = Literal["hardware", "device", "emulation", "host"]
SOURCES: dict[Source, str] = {
    "hardware": "measured on hardware",
    "device": "by the device's own clock, which may be an emulator's",
    "emulation": "counted in emulation",
    "host": "measured on the host",
}


class Signature(NamedTuple):
    """A letter for each value: uint32, int32, float, truth value or bytes."""

    number: int
    arguments: str
    results: str


@dataclass(frozen=True)
class Description:
    model: str
    model_id: str  # of the model file
    bundle_id: str  # of the model file, the compiler and its options
    build_id: str  # of the whole image
    board: str
    cpu: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    functions: dict[str, Signature]
    ns_per_instruction: int | None  # only in an emulator
    protocol: int = PROTOCOL_VERSION

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            fields = json.loads(text)
            functions = [entry.split(":") for entry in fields["functions"]]
            return cls(
                **{key: fields[key] for key in ("model", "board", "cpu")},
                **{key: fields[key] for key in ("model_id", "bundle_id", "build_id")},
                inputs=list(map(TensorSpec.from_json, fields["inputs"])),
                outputs=list(map(TensorSpec.from_json, fields["outputs"])),
                functions={f[0]: Signature(i, f[1], f[2]) for i, f in enumerate(functions)},
                ns_per_instruction=fields.get("ns_per_instruction"),
            )
        except (ValueError, LookupError, TypeError) as error:
            raise DeviceError(f"the firmware's description is not valid: {error!r}") from None

    def __str__(self) -> str:
        return f"{self.model} on {self.board} (build {self.build_id})"


@dataclass(frozen=True)
class Timing:
    """One inference, or the mean of several, by the device's own clock."""

    source: Source
    seconds: float | None  # an emulator models no time
    instructions: int | None  # only an emulator counts them

    @classmethod
    def of(cls, seconds: float, device: Description, is_physical: bool = True) -> Self:
        if device.ns_per_instruction:
            return cls("emulation", None, round(seconds * 1e9 / device.ns_per_instruction))
        if device.board == "host":
            return cls("host", seconds, None)
        return cls("hardware" if is_physical else "device", seconds, None)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        if self.seconds is None:
            return f"{self.instructions:,} instructions, {SOURCES[self.source]}"
        return f"{self.seconds * 1000:.3f} ms, {SOURCES[self.source]}"
