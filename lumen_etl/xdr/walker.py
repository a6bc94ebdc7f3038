"""Steps over one XDR value by running a program made from its definition. Checks every length, tag and depth."""

import numpy as np

from lumen_etl.native.jit import Ints, helper
from lumen_etl.native.memory import get_i32, get_u32

# An instruction is [operation, bytes to skip first, next instruction, a, b].
SWITCH = 0  # Tag a goes on to `next`. At b is the count of tags, then the target of each later one, or 0.
OPAQUE = 1  # Up to a bytes, padded.
ARRAY = 2  # Up to a items, read by the code at b.
MARK = 3  # Notes mark a and the address.
REPEAT = 4  # Ends an item: back to b while more remain.
CALL = 5  # Runs the code at b.
RETURN = 6

CUT_SHORT, UNKNOWN_TAG, TOO_LONG, TOO_DEEP = -1, -2, -3, -4
MARK_BITS = 8
STACK_SLOTS = 8192  # Two a level of ScVal, so four times the nesting that stellar-core admits.


@helper
def _at(array: Ints, index: int) -> int:
    """An unsigned index spares the test for a negative one, on the walk's critical path."""
    return array[np.uint64(index)]  # type: ignore[no-any-return]


@helper
def walk(program: Ints, pc: int, at: int, end: int, stack: Ints, marks: Ints) -> int:
    """Returns the address after the value, or a fault. `marks[0]` counts the marks, and `stack[0]` gets the
    address of a fault. A mark is `address << MARK_BITS | mark`."""
    depth = count = fault = 0
    while fault == 0:
        operation = _at(program, pc)
        at += _at(program, pc + 1)
        following, a = _at(program, pc + 2), _at(program, pc + 3)
        if operation <= ARRAY:
            if at + 4 > end:
                fault = CUT_SHORT
            elif operation == SWITCH:
                arm = get_i32(at) - a
                if arm:
                    table = _at(program, pc + 4)
                    following = _at(program, table + arm) if 0 < arm < _at(program, table) else 0
                    if following == 0:
                        fault = UNKNOWN_TAG
                        break
                at += 4
            elif get_u32(at) > a:
                fault = TOO_LONG
            elif operation == OPAQUE or get_u32(at) == 0:
                at += 4 + (get_u32(at) + 3 & -4)
            else:
                depth += 1
                stack[depth], following = get_u32(at), _at(program, pc + 4)
                at += 4
        elif operation == CALL:
            depth += 1
            stack[depth], following = following, _at(program, pc + 4)
        elif operation == REPEAT:
            stack[depth] -= 1
            if stack[depth]:
                following = _at(program, pc + 4)
            else:
                depth -= 1
        elif at > end:
            fault = CUT_SHORT
        elif operation == MARK:
            count += 1
            if count == len(marks):
                fault = TOO_LONG
            else:
                marks[count] = at << MARK_BITS | a
        elif depth:
            following = _at(stack, depth)
            depth -= 1
        else:
            marks[0] = count
            return at
        if depth + 1 == len(stack):
            fault = TOO_DEEP
        pc = following
    stack[0] = at
    return fault
