"""Writes a row for each contract invocation in one transaction.

The outermost call comes from the envelope. The calls that it makes are known only from the diagnostic events
`fn_call`, `fn_return` and `error`, which are first gathered into `frames`, a table of FRAME_WIDTH integers a call.
"""

from lumen_etl.native.jit import Ints, helper
from lumen_etl.native.memory import get_i32, get_i64, get_u32
from lumen_etl.xdr import marks as m
from lumen_etl.xdr import tags
from lumen_etl.xdr.details import rows
from lumen_etl.xdr.details.rows import KEY_BYTES, Output, address_at, contract_in, is_equal, kind_of, size_at
from lumen_etl.xdr.records import is_wanted

# CONTRACT, ERROR, MESSAGE and RAISED_BY are addresses, and CALL and RETURN are marks of events. Each is 0 if unknown.
_CONTRACT, _PARENT, _DEPTH, _CALL, _RETURN, _ERROR, _MESSAGE, _RAISED_BY, _TOOK_EFFECT = range(9)
FRAME_WIDTH = 9

DIAGNOSTIC_EVENT = 2
_SOURCE_CREDENTIALS = 0
_ERROR_BYTES = 12


def _outline(text: bytes) -> tuple[int, int]:
    """Returns a text's length and first eight bytes, which is enough to tell the host's own texts apart."""
    return len(text), int.from_bytes(text[:8].ljust(8, b"\0"))


_FN_CALL, _FN_RETURN, _ERROR_TOPIC, _HOST_FN_FAILED = map(
    _outline, (b"fn_call", b"fn_return", b"error", b"host_fn_failed")
)
_CHECK_AUTH, _AUTH_FAILED, _TRY_CALL_FAILED = map(
    _outline, (b"__check_auth", b"failed account authentication with error", b"contract try_call failed")
)


@helper
def _is_text(at: int, tag: int, text: tuple[int, int]) -> bool:
    """Tells whether the ScVal at an address, which may be 0, is this Symbol or String of the host's."""
    return at != 0 and get_i32(at) == tag and get_u32(at + 4) == text[0] and get_i64(at + 8) == text[1]


@helper
def _is_host_event(marks: Ints, event: int, name: tuple[int, int], topics: int) -> bool:
    """Tells whether the diagnostic event at this mark is the host's own, with this name and number of topics."""
    if get_i32(address_at(marks, event + 1)) != DIAGNOSTIC_EVENT:
        return False
    for topic in range(topics):
        if kind_of(marks, event + 2 + topic) != m.DIAGNOSTIC_TOPIC:
            return False
    is_named = _is_text(address_at(marks, event + 2), tags.SYMBOL, name)
    return is_named and kind_of(marks, event + 2 + topics) == m.DIAGNOSTIC_DATA


@helper
def callee_in(marks: Ints, event: int) -> int:
    """Returns the address of the hash of the contract that an `fn_call` event calls, or 0 for any other event."""
    if not _is_host_event(marks, event, _FN_CALL, 3):
        return 0
    at = address_at(marks, event + 3)
    return at + 8 if get_i32(at) == tags.BYTES and get_u32(at + 4) == KEY_BYTES else 0


@helper
def _reports_error(marks: Ints, event: int) -> bool:
    """Tells whether a diagnostic event is the host's report of an error, which is then its second topic."""
    is_report = _is_host_event(marks, event, _ERROR_TOPIC, 2) or _is_host_event(marks, event, _HOST_FN_FAILED, 2)
    return is_report and get_i32(address_at(marks, event + 3)) == tags.ERROR


@helper
def _innermost(frames: Ints, current: int, contract: int) -> int:
    """Returns the innermost unfinished call of this contract, from `current` outwards, or else the outermost call."""
    while current and not is_equal(frames[current + _CONTRACT], contract, KEY_BYTES):
        current = frames[current + _PARENT]
    return current


@helper
def _message_in(at: int) -> int:
    """Returns the address of the String that an error event's data is or starts with, or 0."""
    if get_i32(at) == tags.VEC and get_u32(at + 4) and get_u32(at + 8):
        at += 12
    return at if get_i32(at) == tags.STRING else 0


@helper
def _note_error(marks: Ints, event: int, frames: Ints, current: int) -> int:
    """Gives an error to the call that reports it and to the unfinished calls inside it, and returns that call.

    A failed call has no `fn_return`, so its caller's report is what ends it. The host repeats an error at each level
    that it passes, and only the first report says where it was raised and why.
    """
    error, reporter = address_at(marks, event + 3), contract_in(address_at(marks, event))
    message, raised_by = _message_in(address_at(marks, event + 4)), 0
    is_caught = _is_text(message, tags.STRING, _TRY_CALL_FAILED)
    # A smart account can ask for its own authorization. This report is then not from the `__check_auth` that failed.
    in_check = current != 0 and _is_text(address_at(marks, frames[current + _CALL] + 4), tags.SYMBOL, _CHECK_AUTH)
    ends_check = in_check and _is_text(message, tags.STRING, _AUTH_FAILED)
    outer = _innermost(frames, frames[current + _PARENT] if ends_check else current, reporter)
    while True:
        if is_equal(frames[current + _ERROR], error, _ERROR_BYTES):
            message, raised_by = frames[current + _MESSAGE], frames[current + _RAISED_BY]
        elif current == outer or not frames[current + _ERROR]:
            raised_by = raised_by or frames[current + _CONTRACT]
            frames[current + _ERROR], frames[current + _MESSAGE] = error, message
            frames[current + _RAISED_BY] = raised_by
        if current == outer:
            if is_caught:  # The caller goes on, and an error that it raises later is its own, whatever the code.
                frames[outer + _ERROR] = frames[outer + _MESSAGE] = frames[outer + _RAISED_BY] = 0
            return outer
        current = frames[current + _PARENT]


@helper
def _start_frame(frames: Ints, frame: int, contract: int, parent: int, event: int) -> None:
    for column in range(FRAME_WIDTH):
        frames[frame + column] = 0
    frames[frame + _CONTRACT], frames[frame + _PARENT], frames[frame + _CALL] = contract, parent, event
    frames[frame + _DEPTH] = frames[parent + _DEPTH] + 1 if frame else 0


@helper
def _gather_frames(marks: Ints, first: int, last: int, callee: int, frames: Ints) -> int:
    """Fills `frames` from the diagnostic events among these marks, in the order of the calls, and returns their count.

    The first frame is the host function itself. `callee` is the contract that it invokes, or 0 if it does something
    else, such as a deployment that calls a constructor.
    """
    _start_frame(frames, 0, callee, 0, 0)
    count, current, awaits_outermost = 1, 0, callee != 0
    for event in range(first, last):
        if kind_of(marks, event) != m.DIAGNOSTIC:
            continue
        reporter, called = contract_in(address_at(marks, event)), callee_in(marks, event)
        if called and awaits_outermost:
            awaits_outermost = False
        elif called:
            parent, current = _innermost(frames, current, reporter), count * FRAME_WIDTH
            _start_frame(frames, current, called, parent, event)
            count += 1
        elif _is_host_event(marks, event, _FN_RETURN, 2):
            current = _innermost(frames, current, reporter)
            frames[current + _RETURN], current = event, frames[current + _PARENT]
        elif _reports_error(marks, event):
            current = _note_error(marks, event, frames, current)
    return count


@helper
def _put_vec_start(out: Output, size: int) -> None:
    """Starts a field that holds an ScVal Vec, whose count and items take `size` bytes."""
    rows.put_word(out, 8 + size)
    rows.put_word(out, tags.VEC)
    rows.put_word(out, 1)


@helper
def _put_reported_arguments(out: Output, at: int, size: int) -> None:
    """Appends an inner call's arguments as a Vec. The host reports none as Void, one as itself, and more as a Vec."""
    if get_i32(at) == tags.VEC and get_u32(at + 4) and get_u32(at + 8) > 1:
        rows.put_field(out, at, size)
    else:
        count = 0 if get_i32(at) == tags.VOID else 1
        _put_vec_start(out, 4 + count * size)
        rows.put_word(out, count)
        rows.put_raw(out, at, count * size)


@helper
def _put_signers(out: Output, marks: Ints, first: int, last: int, source: int) -> None:
    """Appends a Vec with the address of each authorization among an envelope's marks. `source` is the caller's key."""
    count = size = 0
    for number in range(first, last):
        if kind_of(marks, number) == m.CREDENTIALS:
            is_source = get_i32(address_at(marks, number)) == _SOURCE_CREDENTIALS
            count, size = count + 1, size + 4 + (40 if is_source else size_at(marks, number + 1))
    _put_vec_start(out, 4 + size)
    rows.put_word(out, count)
    for number in range(first, last):
        if kind_of(marks, number) == m.CREDENTIALS and get_i32(address_at(marks, number)) == _SOURCE_CREDENTIALS:
            rows.put_address_value(out, rows.ACCOUNT_ADDRESS, source)
        elif kind_of(marks, number) == m.CREDENTIALS:
            rows.put_word(out, tags.ADDRESS)
            rows.put_raw(out, address_at(marks, number + 1), size_at(marks, number + 1))


@helper
def _put_return_value(out: Output, marks: Ints, first: int, last: int) -> None:
    """Appends the return value that the meta among these marks holds, or a null field."""
    at = size = 0
    for number in range(first, last):
        if kind_of(marks, number) == m.RETURN_VALUE:
            at, size = address_at(marks, number), size_at(marks, number)
        elif kind_of(marks, number) == m.OPTIONAL_RETURN_VALUE and get_i32(address_at(marks, number)):
            at, size = address_at(marks, number) + 4, size_at(marks, number) - 4
    rows.put_field(out, at, size)


@helper
def _put_error(out: Output, frames: Ints, frame: int, has_failed: bool) -> None:
    """Appends a call's error, its message and the contract that raised it. They are null unless the call failed."""
    message = frames[frame + _MESSAGE] if has_failed else 0
    rows.put_field(out, frames[frame + _ERROR] if has_failed else 0, _ERROR_BYTES)
    rows.put_field(out, message, 8 + (get_u32(message + 4) + 3 & -4) if message else 0)
    rows.put_address(out, rows.CONTRACT_ADDRESS, frames[frame + _RAISED_BY] if has_failed else 0)


@helper
def write_calls(
    out: Output,
    marks: Ints,
    wanted: Ints,
    frames: Ints,
    meta: tuple[int, int],
    invocation: tuple[int, int, int],
    position: int,
    outcome: tuple[int, int],
) -> None:
    """Writes the wanted contracts' calls in one transaction, numbered from `position` in the order they were made.

    `meta` is the range of the transaction's marks. `invocation` is the envelope's CALLEE mark (0 if it has none), the
    end of the envelope's marks, and the key of the operation's source. `outcome` is whether the transaction succeeded,
    and its most specific result code.

    A row's numbers are its depth, whether it took effect, and that code. Its fields are the transaction's hash, the
    callee, function, caller, signers, arguments, result, error, error message and the contract that raised the error.
    """
    (first, last), (call, envelope_end, source), (succeeded, code) = meta, invocation, outcome
    tx_hash, callee = address_at(marks, first), contract_in(address_at(marks, call)) if call else 0
    count = _gather_frames(marks, first, last, callee, frames)
    frames[_TOOK_EFFECT] = succeeded
    if call and is_wanted(callee, wanted):
        rows.start_row(out, rows.CALL, position, 0, succeeded, code)
        rows.put_field(out, tx_hash, KEY_BYTES)
        rows.put_field(out, callee, KEY_BYTES)
        rows.put_value(out, tags.SYMBOL, address_at(marks, call + 1), size_at(marks, call + 1))
        rows.put_address(out, rows.ACCOUNT_ADDRESS, source)
        _put_signers(out, marks, call, envelope_end, source)
        _put_vec_start(out, size_at(marks, call + 2))
        rows.put_raw(out, address_at(marks, call + 2), size_at(marks, call + 2))
        _put_return_value(out, marks, first, last if succeeded else first)
        _put_error(out, frames, 0, succeeded == 0)
    for index in range(1, count):
        frame = index * FRAME_WIDTH
        event, returned, parent = frames[frame + _CALL], frames[frame + _RETURN], frames[frame + _PARENT]
        frames[frame + _TOOK_EFFECT] = returned != 0 and frames[parent + _TOOK_EFFECT] != 0
        if not is_wanted(frames[frame + _CONTRACT], wanted):
            continue
        rows.start_row(out, rows.CALL, position + index, frames[frame + _DEPTH], frames[frame + _TOOK_EFFECT], 0)
        rows.put_field(out, tx_hash, KEY_BYTES)
        rows.put_field(out, frames[frame + _CONTRACT], KEY_BYTES)
        rows.put_field(out, address_at(marks, event + 4), size_at(marks, event + 4))
        caller = contract_in(address_at(marks, event))  # No contract calls the constructor of an account's deployment.
        rows.put_address(out, rows.CONTRACT_ADDRESS if caller else rows.ACCOUNT_ADDRESS, caller or source)
        rows.put_word(out, -1)
        _put_reported_arguments(out, address_at(marks, event + 5), size_at(marks, event + 5))
        rows.put_field(out, address_at(marks, returned + 4) if returned else 0, size_at(marks, returned + 4))
        _put_error(out, frames, frame, returned == 0)
