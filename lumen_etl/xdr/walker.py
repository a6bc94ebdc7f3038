"""Steps over one XDR value by running a program made from its definition, and checks every length, tag and depth."""

import numpy as np

from lumen_etl.native.jit import Ints, helper
from lumen_etl.native.memory import get_i32, get_u32

# An instruction is [operation, bytes to skip first, next instruction, a, b].
# SWITCH reads a union's tag. The lowest tag is a, and it leads to `next`. At b is a table with the number of tags,
# then the target of each higher tag, or 0 for a tag that the union lacks.
SWITCH = 0
OPAQUE = 1  # Skips a padded string of up to a bytes.
ARRAY = 2  # Reads up to a items, each with the code at b.
MARK = 3  # Notes the mark a with the current address.
REPEAT = 4  # Ends an array's item, and goes back to b while more remain.
CALL = 5  # Runs the code at b.
RETURN = 6

CUT_SHORT, UNKNOWN_TAG, TOO_LONG, TOO_DEEP = -1, -2, -3, -4
MARK_BITS = 8
STACK_SLOTS = 8192  # A level of ScVal takes two, so this is four times the nesting that stellar-core admits.


@helper
def _at(array: Ints, index: int) -> int:
    """Returns `array[index]`. An unsigned index spares Numba's test for a negative one, on the walk's critical path."""
    return array[np.uint64(index)]  # type: ignore[no-any-return]


@helper
def walk(program: Ints, pc: int, at: int, end: int, stack: Ints, marks: Ints) -> int:
    """Runs `program` from instruction `pc` over the bytes from the address `at` to `end`.

    Returns the address after the value, or a negative fault, whose address goes in `stack[0]`. The marks go in `marks`
    from index 1, each as `address << MARK_BITS | mark`, and `marks[0]` gets their count.
    """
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
