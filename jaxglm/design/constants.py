"""Constant vectors in a formula: R's c(), seq() and `:`."""

import numpy as np

from jaxglm.design.call import Call, Value, is_na, pack_constants
from jaxglm.design.limits import MAX_VECTOR_LENGTH


def concatenate(call: Call, *items: Value) -> Value:
    """Evaluate R's c(), which converts logical `items` to numbers if any item is a number."""
    constants = [*call.to_constants(item) for item in items]
    if {type(constant) for constant in constants if not is_na(constant)} == {bool, float}:
        return pack_constants([*map(float, constants)])
    return pack_constants(constants)


def _read_number(call: Call, value: Value) -> float:
    if not (isinstance(value, float) and np.isfinite(value)):
        call.raise_error(
            "a sequence requires finite numbers; for the product of two columns write I(a * b), "
            "and for the combinations of two factors interaction(a, b)"
        )
    return value


def _build_stepped_sequence(call: Call, start: float, stop: float, step: float | None) -> np.ndarray:
    if start == stop:
        return np.array([start])
    signed_step = np.sign(stop - start) if step is None else step
    if not (step_count := np.divide(stop - start, signed_step)) >= 0:
        call.raise_error(f"by = {step:g} has the wrong sign for a sequence from {start:g} to {stop:g}")
    tolerance = float(np.finfo(np.float32).eps) if step is None else 1e-10  # R's, for `:` and for seq()
    length = call.to_integer(float(np.floor(step_count + tolerance)) + 1, "its length", 1, MAX_VECTOR_LENGTH)
    values = start + signed_step * np.arange(length)
    return values if step is None else values.clip(min(start, stop), max(start, stop))


def build_sequence(
    call: Call,
    from_: Value | None = None,
    to: Value | None = None,
    by: Value | None = None,
    length_out: Value | None = None,
) -> Value:
    """Evaluate R's seq() or `:`."""
    start, stop, step, requested_length = (
        None if arg is None else _read_number(call, arg) for arg in (from_, to, by, length_out)
    )
    if requested_length is None:
        if stop is None and step is None:  # seq(n) is 1:n
            start, stop = None, start
        values = _build_stepped_sequence(call, 1.0 if start is None else start, 1.0 if stop is None else stop, step)
        return pack_constants(values.tolist())
    length = call.to_integer(float(np.ceil(requested_length)), "length.out", 1, MAX_VECTOR_LENGTH)
    offsets = np.arange(length) * (1.0 if step is None else step)
    if stop is None:
        values = (1.0 if start is None else start) + offsets
    elif start is None:
        values = stop - offsets[::-1]
    elif step is None:
        values = np.linspace(start, stop, length)
    else:
        call.raise_error("give at most three of from, to, by and length.out")
    return pack_constants(values.tolist())
