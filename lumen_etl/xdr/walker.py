"""Steps over one XDR value by running a program made from its definition, and checks every length, tag and depth."""

import numpy as np

from lumen_etl.native.jit import Ints, helper
from lumen_etl.native.memory import get_i32, get_u32

# An instruction is [operation, bytes to skip first, next instruction, a, b, mark, zero]. The walk's time goes by the
# number of instructions, so the last two do small jobs on the way, unless they are NONE. `mark` is one to note, as
# `offset << MARK_BITS | mark`, and `zero` is the offset of a tag that must be 0. Offsets count from before the skip.
NONE = -1
# SWITCH reads a union's tag. The lowest tag is a, and it leads to `next`. At b is a table with the number of tags,
# then the target of each higher tag, or 0 for a tag that the union lacks.
SWITCH = 0
OPAQUE = 1  # Skips a padded string of up to a bytes.
ARRAY = 2  # Reads up to a items, each with the code at b.
EITHER = 3  # Reads a tag of 0, which leads to `next`, or of a = 1, which leads to b. It is quicker than SWITCH.
REPEAT = 4  # Ends an array's item, and goes back to b while more remain.
CALL = 5  # Runs the code at b.
RETURN = 6
PASS = 7  # Does nothing more, and is there to carry a mark.

CUT_SHORT, UNKNOWN_TAG, TOO_LONG, TOO_DEEP = -1, -2, -3, -4
MARK_BITS = 8
STACK_SLOTS = 8192  # A level of ScVal takes two, so this is four times the nesting that stellar-core admits.


@helper
def _at(array: Ints, index: int) -> int:
    """Returns `array[index]`. An unsigned index spares Numba's test for a negative one, on the walk's critical path."""
    return array[np.uint64(index)]  # type: ignore[no-any-return]


@helper
def _stop(stack: Ints, at: int, fault: int) -> int:
    """Notes where a fault was found, and returns the fault."""
    stack[0] = at
    return fault


@helper
def walk(program: Ints, pc: int, at: int, end: int, stack: Ints, marks: Ints) -> int:
    """Runs `program` from instruction `pc` over the bytes from the address `at` to `end`.

    Returns the address after the value, or a negative fault, whose address goes in `stack[0]`. The marks go in `marks`
    from index 1, each as `address << MARK_BITS | mark`, and `marks[0]` gets their count.
    """
    depth = count = 0
    while True:
        operation, mark, zero = _at(program, pc), _at(program, pc + 5), _at(program, pc + 6)
        if zero != NONE and (at + zero + 4 > end or get_u32(at + zero)):
            return _stop(stack, at + zero, CUT_SHORT if at + zero + 4 > end else UNKNOWN_TAG)
        if mark != NONE:
            count += 1
            if count == len(marks):
                return _stop(stack, at, CUT_SHORT if at + (mark >> MARK_BITS) > end else TOO_LONG)
            marks[np.uint64(count)] = (at << MARK_BITS) + mark
        at += _at(program, pc + 1)
        following, a, b = _at(program, pc + 2), _at(program, pc + 3), _at(program, pc + 4)
        if operation <= EITHER:
            if at + 4 > end:
                return _stop(stack, at, CUT_SHORT)
            word = get_u32(at)
            if operation == SWITCH:
                arm = get_i32(at) - a
                if arm:
                    following = _at(program, b + arm) if 0 < arm < _at(program, b) else 0
                    if following == 0:
                        return _stop(stack, at, UNKNOWN_TAG)
            elif word:
                if word > a:
                    return _stop(stack, at, UNKNOWN_TAG if operation == EITHER else TOO_LONG)
                if operation == OPAQUE:
                    at += word + 3 & -4
                else:
                    following = b
                if operation == ARRAY:
                    depth += 1
                    if depth + 1 == len(stack):
                        return _stop(stack, at, TOO_DEEP)
                    stack[np.uint64(depth)] = word
            at += 4
        elif operation == REPEAT:
            stack[np.uint64(depth)] -= 1
            if _at(stack, depth):
                following = b
            else:
                depth -= 1
        elif operation == CALL:
            depth += 1
            if depth + 1 == len(stack):
                return _stop(stack, at, TOO_DEEP)
            stack[np.uint64(depth)], following = following, b
        elif at > end:
            return _stop(stack, at, CUT_SHORT)
        elif operation == RETURN:
            if depth == 0:
                marks[0] = count
                return at
            following = _at(stack, depth)
            depth -= 1
        pc = following
