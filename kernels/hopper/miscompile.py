"""A check of the machine code for a fault of ptxas. Importing this file needs no Gluon.

ptxas 12.8 can give k and v, which a loop holds in registers for its matmuls, the same registers as the weights that the
loop computes. The gradients are then wrong from the second step on. No kernel of ours is known to meet this, but each
set of options and each Triton compiles its own, so every kernel that holds k and v is read once before it runs.
"""

import functools
import re
from typing import Any

from ..runtime.compiler import dump

_REGISTER_OPERAND = re.compile(r"HGMMA\S* R\d+, (R\d+), gdesc\[\w+\](\.tnspB)?")


class Miscompiled(Exception):
    pass


def overwrites_keys(sass: str) -> bool:
    """k and v multiply an untransposed operand, and the weights and dS a transposed one."""
    for role in sass.split("USETMAXREG"):  # each warpgroup's code begins with one, and has registers of its own
        operands = _REGISTER_OPERAND.findall(role)
        held = {register for register, transposed in operands if not transposed}
        if any(transposed and register in held for register, transposed in operands):
            return True
    return False


@functools.cache
def check_key_registers(compiled: Any) -> None:
    if overwrites_keys(dump(compiled, "-sass")):
        raise Miscompiled("ptxas gave k and v registers that the loop overwrites")
