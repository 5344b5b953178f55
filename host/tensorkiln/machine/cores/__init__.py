"""Each core's pipeline.

The rules are from Arm's reference manuals, from the measurements in github.com/jnk0le/random, and
from SLOTHY's machine models. Where a time depends on the data, it is the middle of its range.
"""

from tensorkiln.machine.cores.m0plus import CortexM0Plus
from tensorkiln.machine.cores.m4 import CortexM3, CortexM4
from tensorkiln.machine.cores.m7 import CortexM7
from tensorkiln.machine.cores.m33 import CortexM33
from tensorkiln.machine.cores.m55 import CortexM55
from tensorkiln.machine.instructions import Instruction
from tensorkiln.machine.pipeline import Facts, Pipeline, Scoreboard


class InstructionCount(Pipeline):
    """For cores whose pipeline is not modelled."""

    name, unit = "", "instructions"

    def issue(self, board: Scoreboard, this: Instruction, facts: Facts) -> int:
        return 1


M0PLUS, M3, M4 = CortexM0Plus(), CortexM3(), CortexM4()
M33, M7, M55 = CortexM33(), CortexM7(), CortexM55()
INSTRUCTION_COUNT = InstructionCount()
