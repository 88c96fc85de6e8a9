"""One span through a Gated DeltaNet, by MLX's own kernel for the recurrence."""

import mlx.core as mx

from bonsai_mlx.backends.arithmetic import KEY_EPSILON
from bonsai_mlx.backends.protocol import DeltaSpec, DeltaWeights
from bonsai_mlx.backends.state import DELTA_HEAD, TAPS
from bonsai_mlx.backends.step import Span

_OLD = TAPS - 1  # The window's rows that the memories have taken in.


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def recur(
    part: list[mx.array],
    span: Span,
    inputs: mx.array,
    spec: DeltaSpec,
    weights: DeltaWeights[mx.array],
) -> tuple[mx.array, list[mx.array]]:
    """Return each token's reading of the memories, and the successor of this part of the slot.

    A part is the memories and the window, in float32. The window's unused rows may be left off.
    """
    heads, period = spec.value_heads, spec.key_heads if spec.cyclic else 1
    memory, window = _for_mlx(part[0], heads, period), part[1].reshape(-1, inputs.shape[1])
    if span.fresh:
        memory, window = mx.zeros_like(memory), mx.pad(window[_OLD:], [(_OLD, 0), (0, 0)])
    rows = mx.concatenate([window[: _OLD + span.replayed], inputs])
    window = mx.contiguous(rows[-(_OLD + span.pending) :])  # A view would keep all the rows.

    channels, alpha, beta = mx.split(rows[None], [-2 * heads, -heads], axis=2)
    taps = weights.taps.reshape(TAPS, -1).T[..., None]
    mixed = silu(mx.conv1d(channels, taps, groups=len(taps)))
    q, k, v = mx.split(mx.unflatten(mixed, 2, (-1, DELTA_HEAD)), [spec.key_heads, -heads], axis=2)
    q, k = (mx.fast.rms_norm(x, None, KEY_EPSILON / DELTA_HEAD) for x in (q, k))
    kept = mx.exp(weights.rates * mx.logaddexp(alpha[:, _OLD:] + weights.biases, 0))
    q, k, written = q / DELTA_HEAD, k * DELTA_HEAD**-0.5, mx.sigmoid(beta[:, _OLD:])
    if spec.cyclic:  # MLX has no kernel for the 27B's heads with q and k repeated instead.
        v, kept, written = (_regrouped(x, 2, period) for x in (v, kept, written))

    def advance(some: slice) -> list[mx.array]:
        gates = kept[:, some], written[:, some]
        return mx.fast.gated_delta_update(q[:, some], k[:, some], v[:, some], *gates, memory)

    readings, settled = [], len(rows) - _OLD - span.pending
    if settled:
        reading, memory = advance(slice(settled))
        readings.append(reading[0])
    if span.pending:
        reading, _ = advance(slice(settled, None))
        readings.append(reading[0])
    result = mx.concatenate(readings)[span.replayed :]
    if spec.cyclic:
        result = _regrouped(result, 1, heads // period)
    return result, [_for_slot(memory, period), window]


def _for_mlx(memory: mx.array, heads: int, period: int) -> mx.array:
    """A slot's memories as MLX takes them: [1, head, value, key], in runs that share a key head."""
    by_key_head = memory.reshape(-1, period, DELTA_HEAD, DELTA_HEAD).transpose(1, 0, 3, 2)
    return by_key_head.reshape(1, heads, DELTA_HEAD, DELTA_HEAD)


def _for_slot(memory: mx.array, period: int) -> mx.array:
    """The reverse. It is only a view, which the next step turns back, so neither copies."""
    return memory.reshape(period, -1, DELTA_HEAD, DELTA_HEAD).transpose(1, 0, 3, 2)


def _regrouped(x: mx.array, axis: int, period: int) -> mx.array:
    """Bring together the heads that lie `period` apart."""
    return mx.unflatten(x, axis, (-1, period)).swapaxes(axis, axis + 1).reshape(x.shape)
