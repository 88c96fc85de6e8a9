"""Runs a span through a Gated DeltaNet, with MLX's own kernel for the recurrence."""

import mlx.core as mx

from bonsai_mlx.backends.arithmetic import KEY_EPSILON
from bonsai_mlx.backends.lazy import silu
from bonsai_mlx.backends.protocol import DeltaSpec, DeltaWeights
from bonsai_mlx.backends.state import DELTA_HEAD, TAPS
from bonsai_mlx.backends.step import Span

_HISTORY = TAPS - 1  # The earlier tokens that the convolution needs.


def gated_delta_rule(
    part: list[mx.array],
    span: Span,
    inputs: mx.array,
    spec: DeltaSpec,
    weights: DeltaWeights[mx.array],
) -> tuple[mx.array, list[mx.array]]:
    """Return each token's readout, and one layer's part of the slot after the span.

    A part is the recurrent state and the convolution's window, in float32. The window's unused
    rows may be left off.
    """
    heads, period = spec.value_heads, spec.key_heads if spec.cyclic else 1
    state, window = _to_mlx_layout(part[0], heads, period), part[1].reshape(-1, inputs.shape[1])
    if span.fresh:
        state, window = mx.zeros_like(state), mx.pad(window[_HISTORY:], [(_HISTORY, 0), (0, 0)])
    rows = mx.concatenate([window[: _HISTORY + span.replayed], inputs])
    window = mx.contiguous(rows[-(_HISTORY + span.pending) :])  # A view would keep all the rows.

    channels, alpha, raw_beta = mx.split(rows[None], [-2 * heads, -heads], axis=2)
    taps = weights.taps.reshape(TAPS, -1).T[..., None]
    mixed = silu(mx.conv1d(channels, taps, groups=len(taps)))
    q, k, v = mx.split(mx.unflatten(mixed, 2, (-1, DELTA_HEAD)), [spec.key_heads, -heads], axis=2)
    q, k = (mx.fast.rms_norm(x, None, KEY_EPSILON / DELTA_HEAD) for x in (q, k))
    decay = mx.exp(weights.rates * mx.logaddexp(alpha[:, _HISTORY:] + weights.biases, 0))
    q, k, beta = q / DELTA_HEAD, k * DELTA_HEAD**-0.5, mx.sigmoid(raw_beta[:, _HISTORY:])
    if spec.cyclic:  # MLX has no kernel for the 27B's heads with q and k repeated instead.
        v, decay, beta = (_regrouped(x, 2, period) for x in (v, decay, beta))

    def advance(some: slice) -> list[mx.array]:
        gates = decay[:, some], beta[:, some]
        return mx.fast.gated_delta_update(q[:, some], k[:, some], v[:, some], *gates, state)

    readouts, committed = [], len(rows) - _HISTORY - span.pending
    if committed:  # Only these tokens change the state.
        readout, state = advance(slice(committed))
        readouts.append(readout[0])
    if span.pending:
        readout, _ = advance(slice(committed, None))
        readouts.append(readout[0])
    result = mx.concatenate(readouts)[span.replayed :]
    if spec.cyclic:
        result = _regrouped(result, 1, heads // period)
    return result, [_to_slot_layout(state, period), window]


def _to_mlx_layout(state: mx.array, heads: int, period: int) -> mx.array:
    """The recurrent state as MLX takes it: [1, head, value, key], grouped by key head."""
    by_key_head = state.reshape(-1, period, DELTA_HEAD, DELTA_HEAD).transpose(1, 0, 3, 2)
    return by_key_head.reshape(1, heads, DELTA_HEAD, DELTA_HEAD)


def _to_slot_layout(state: mx.array, period: int) -> mx.array:
    """The recurrent state in a slot's order, as a view that the next step undoes with no copy."""
    return state.reshape(period, -1, DELTA_HEAD, DELTA_HEAD).transpose(1, 0, 3, 2)


def _regrouped(x: mx.array, axis: int, period: int) -> mx.array:
    """Bring together the heads that lie `period` apart."""
    return mx.unflatten(x, axis, (-1, period)).swapaxes(axis, axis + 1).reshape(x.shape)
