"""A JSON schema's numeric bounds, restated so that llguidance keeps to them.

llguidance turns bounds into a regex over digits, which has three faults:

- The regex can let an exclusive bound through, as 0, or as 0.99999999999999999, which a JSON
  parser rounds to 1. So an exclusive bound becomes the nearest inclusive bound.
- The regex lacks the numbers that a bound begins with, as 0.2 for 0.25. So those are listed.
- The regex lets -0.000 go on for ever, but never end. So negative numbers get their own range.
"""

import math
from decimal import ROUND_CEILING, ROUND_DOWN, Context, Decimal

from bonsai_mlx.text.tools.definitions import Schema

LARGEST = 9 * 10**17  # llguidance counts a number's whole part in 64 bits.

_KEYS = {1: ("minimum", "exclusiveMinimum"), -1: ("maximum", "exclusiveMaximum")}  # By their sign.
# llguidance reads a bound exactly if it has up to this many digits, and this many after the point.
_DIGITS, _PLACES = 15, 22
_EXACT = Context(prec=1000)


def is_too_far_out(node: Schema) -> bool:
    """Whether all the numbers that a schema allows are beyond `LARGEST`."""
    return any(least > LARGEST for sign in _KEYS for least, _ in _given(node, sign))


def restate_bounds(node: Schema) -> None:
    """Rewrite one schema's bounds in place. An upper bound is treated as a lower bound on -x."""
    given = {sign: max(found) for sign in _KEYS if (found := _given(node, sign))}
    sizes = [abs(least) for least, _ in given.values()]
    is_one_number = len(given) == 2 and given[1] == (-given[-1][0], False) and not given[-1][1]
    if not given or is_one_number or not isinstance(node.get("allOf", []), list):
        return
    scale = Decimal(max(sizes) if len(given) == 2 else 1).adjusted()
    places = max(_PLACES, _DIGITS - scale)  # More, for a range that is all close to 0.
    low, high = (
        sign * (_least(*given[sign], places) if sign in given else -math.inf) for sign in _KEYS
    )
    for key in (*_KEYS[1], *_KEYS[-1]):
        node.pop(key, None)
    choices = [_range(low, high)]
    if node.get("type") != "integer":
        if low < 0 <= high:
            choices = [_range(low, -_least(0, True, places)), _range(0, high)]
        short = {n for bound in (low, high) for n in _beginnings(bound) if low <= n <= high}
        choices += [{"enum": sorted(short)}] if short else []
    if len(choices) == 1:
        node |= choices[0]
    else:
        node.setdefault("allOf", []).append({"anyOf": choices})


def _given(node: Schema, sign: int) -> list[tuple[float, bool]]:
    """The lower bounds of `sign` times the number, and whether each is exclusive."""
    inclusive, exclusive = map(node.get, _KEYS[sign])
    stated = [(inclusive, exclusive is True), (exclusive, True)]  # Draft 4 has it as a switch.
    return [
        (sign * bound, strict)
        for bound, strict in stated
        if isinstance(bound, int | float) and not isinstance(bound, bool)
    ]


def _least(bound: float, exclusive: bool, places: int) -> float:
    """The least number that meets a lower bound, and still does once llguidance has read it."""

    def meets(value: float) -> bool:
        # A float is written with its shortest digits, and a reader keeps a whole number's exactly.
        readings = [value, int(Decimal(repr(value)))] if value.is_integer() else [value]
        return all(read > bound if exclusive else read >= bound for read in readings)

    value = float(max(bound, -LARGEST))
    while not meets(value):
        value = math.nextafter(value, math.inf)
    digits = Decimal(repr(value))
    step = Decimal(10) ** -min(max(_DIGITS - 1 - digits.adjusted(), 0), places)
    margin = step if value and places > _PLACES else 0
    return float(digits.quantize(step, ROUND_CEILING, _EXACT) + margin)


def _range(low: float, high: float) -> Schema:
    bounds = {"minimum": low, "maximum": high}
    return {key: int(n) if n == int(n) else n for key, n in bounds.items() if math.isfinite(n)}


def _beginnings(bound: float) -> list[float]:
    """A bound with one digit after the point, with two, and so on."""
    digits = Decimal(repr(bound))
    places = range(1, len(f"{digits:f}".partition(".")[2]) + 1)
    cut = (digits.quantize(Decimal(10) ** -n, ROUND_DOWN, _EXACT) for n in places)
    return [float(number) for number in cut if number != int(number)]
