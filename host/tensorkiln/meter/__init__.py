"""Runs a bundle alone in QEMU, with no RPC, and says what one inference costs."""

from tensorkiln.meter.cycles import Measurement, measure
from tensorkiln.meter.plugin import obstacle

__all__ = ["Measurement", "measure", "obstacle"]
