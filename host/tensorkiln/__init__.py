"""Tensorkiln turns a trained model into microcontroller firmware, and lets a host talk to it."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln import errors
from tensorkiln.errors import DeviceError, KilnError

if TYPE_CHECKING:
    from tensorkiln.api import build, compile, connect, deploy, load
    from tensorkiln.bundle import Bundle
    from tensorkiln.evaluation import evaluate
    from tensorkiln.hardware import Hardware
    from tensorkiln.profiling import profile
    from tensorkiln.quantization import quantize
    from tensorkiln.rpc.device import Device
    from tensorkiln.tuning import tune

__all__ = [
    "Bundle",
    "Device",
    "DeviceError",
    "Hardware",
    "KilnError",
    "build",
    "compile",
    "connect",
    "deploy",
    "errors",
    "evaluate",
    "load",
    "profile",
    "quantize",
    "tune",
]
_MODULES = {
    "Hardware": "hardware",
    "evaluate": "evaluation",
    "profile": "profiling",
    "quantize": "quantization",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    """Defers even NumPy's import, so that importing the package costs nothing."""
    if name in __all__:
        return getattr(importlib.import_module(f"tensorkiln.{_MODULES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'tensorkiln' has no attribute {name!r}")
