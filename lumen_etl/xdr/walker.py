"""Steps over one XDR value by running a program made from its definition. Checks every length, tag and depth."""

from lumen_etl.native.jit import Ints, helper
from lumen_etl.native.memory import get_i32, get_u32

# An instruction is [operation, bytes to skip first, next instruction, a, b].
SWITCH = 0  # On a tag from a to b; the targets are listed at `next`, 0 where a tag has none.
OPAQUE = 1  # Up to a bytes, padded.
MARK = 2  # Notes mark a and the address.
ARRAY = 3  # Up to a items, read by the code at b.
REPEAT = 4  # Ends an item: back to b while more remain.
CALL = 5  # Runs the code at b.
RETURN = 6

CUT_SHORT, UNKNOWN_TAG, TOO_LONG, TOO_DEEP = -1, -2, -3, -4
MARK_BITS = 8
STACK_SLOTS = 8192  # Two a level of ScVal, so four times the nesting that stellar-core admits.


@helper
def walk(program: Ints, pc: int, at: int, end: int, stack: Ints, marks: Ints) -> int:
    """Returns the address after the value, or a fault. `marks[0]` counts the marks, and `stack[0]` gets the
    address of a fault. A mark is `address << MARK_BITS | mark`."""
    depth = 0
    count = 0
    fault = 0
    while fault == 0:
        operation = program[pc]
        at += program[pc + 1]
        following = program[pc + 2]
        if at + (4 if operation in (SWITCH, OPAQUE, ARRAY) else 0) > end:
            fault = CUT_SHORT
        elif operation == SWITCH:
            tag = get_i32(at)
            pc = program[following + tag - program[pc + 3]] if program[pc + 3] <= tag <= program[pc + 4] else 0
            if pc == 0:
                fault = UNKNOWN_TAG
            else:
                at += 4
        elif operation == MARK:
            count += 1
            if count == len(marks):
                fault = TOO_LONG
            else:
                marks[count] = at << MARK_BITS | program[pc + 3]
                pc = following
        elif operation == REPEAT:
            stack[depth] -= 1
            if stack[depth] > 0:
                pc = program[pc + 4]
            else:
                depth -= 1
                pc = following
        elif operation == RETURN:
            if depth == 0:
                marks[0] = count
                return at
            pc = stack[depth]
            depth -= 1
        elif depth + 1 == len(stack):
            fault = TOO_DEEP
        elif operation == CALL:
            depth += 1
            stack[depth] = following
            pc = program[pc + 4]
        else:
            items = get_u32(at)
            if items > program[pc + 3]:
                fault = TOO_LONG
            elif operation == OPAQUE or items == 0:
                at += 4 + ((items + 3) & -4)
                pc = following
            else:
                at += 4
                depth += 1
                stack[depth] = items
                pc = program[pc + 4]
    stack[0] = at
    return fault
