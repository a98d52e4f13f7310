"""RNN, GRU and LSTM, with their default activations. ONNX's own reference ignores the sequences' lengths."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Takes the input's part of the gates, the states, one direction's R and its bias, and its peepholes.
Cell = Callable[[Tensor, list[Tensor], Tensor, Tensor, Tensor], list[Tensor]]


def _run(
    cell: Cell,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    if layout:
        x, initial = x.transpose(0, 1), [None if state is None else state.transpose(0, 1) for state in initial]
    (steps, batch, _), width = x.shape, r.shape[-1]
    b = w.new_zeros(len(w), 2 * w.shape[1]) if b is None else b
    peepholes = w.new_zeros(len(w), 3 * width) if peepholes is None else peepholes
    lengths = torch.full([batch], steps) if lengths is None else lengths
    y, finals = x.new_zeros(steps, len(w), batch, width), []
    for side in range(len(w)):
        input_bias, state_bias = b[side].chunk(2)
        gates = x @ w[side].T + input_bias
        states = [x.new_zeros(batch, width) if state is None else state[side] for state in initial]
        for step in reversed(range(steps)) if side or direction == "reverse" else range(steps):
            is_live, new = (step < lengths)[:, None], cell(gates[step], states, r[side], state_bias, peepholes[side])
            states = [after.where(is_live, before) for before, after in zip(states, new, strict=True)]
            y[step, side] = new[0].where(is_live, 0)
        finals.append(states)
    last = [torch.stack(states, layout) for states in zip(*finals, strict=True)]
    return [y.permute(2, 0, 1, 3) if layout else y, *last]


def _rnn_cell(gates: Tensor, states: list[Tensor], r: Tensor, bias: Tensor, peepholes: Tensor) -> list[Tensor]:
    return [(gates + states[0] @ r.T + bias).tanh()]


def _gru_cell(
    resets_last: int, gates: Tensor, states: list[Tensor], r: Tensor, bias: Tensor, peepholes: Tensor
) -> list[Tensor]:
    (h,) = states
    (update, reset, new), (own_update, own_reset, own_new) = gates.chunk(3, -1), (h @ r.T + bias).chunk(3, -1)
    update, reset = (update + own_update).sigmoid(), (reset + own_reset).sigmoid()
    own_new = reset * own_new if resets_last else (reset * h) @ r.chunk(3)[2].T + bias.chunk(3)[2]
    return [(1 - update) * (new + own_new).tanh() + update * h]


def _lstm_cell(gates: Tensor, states: list[Tensor], r: Tensor, bias: Tensor, peepholes: Tensor) -> list[Tensor]:
    (h, c), (sees_in, sees_out, sees_forget) = states, peepholes.chunk(3)
    enter, leave, forget, new = (gates + h @ r.T + bias).chunk(4, -1)
    c = (forget + sees_forget * c).sigmoid() * c + (enter + sees_in * c).sigmoid() * new.tanh()
    return [(leave + sees_out * c).sigmoid() * c.tanh(), c]


def _check_activations(given: Sequence[str], default: list[str]) -> None:
    if list(given) not in ([], default, 2 * default):
        raise NotImplementedError(f"the activations {given}")


def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    **options: Any,
) -> list[Tensor]:
    _check_activations(activations, ["Tanh"])
    return _run(_rnn_cell, x, w, r, b, lengths, [h], **options)


def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Tensor]:
    _check_activations(activations, ["Sigmoid", "Tanh"])
    return _run(partial(_gru_cell, linear_before_reset), x, w, r, b, lengths, [h], **options)


def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    input_forget: int = 0,
    **options: Any,
) -> list[Tensor]:
    _check_activations(activations, ["Sigmoid", "Tanh", "Tanh"])
    if input_forget:
        raise NotImplementedError("coupled gates")
    return _run(_lstm_cell, x, w, r, b, lengths, [h, c], peepholes, **options)


OPERATORS: dict[str, Callable[..., Any]] = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}
