"""The search for a row's bits, in plain NumPy and in the kernels' own integer arithmetic."""

import numpy as np

from gramlet._codecs.program import Program, Search

INT16_MIN, INT16_MAX = -(2**15), 2**15 - 1


def best_symbols(program: Program, search: Search, values: np.ndarray) -> np.ndarray:
    """Symbols [rows, width] whose points lie closest to float64 `values`, once those are scaled."""
    energy = (values**2).sum(axis=1, keepdims=True)
    wanted_rms = float(np.float32(search.input_rms)) * _resolution(program)
    scale = wanted_rms / np.sqrt(np.where(energy > 0, energy, np.inf) / values.shape[1])
    return _close_ring(program, search, (values * scale).astype(np.int64).clip(-INT16_MAX, INT16_MAX))


def _resolution(program: Program) -> int:
    """Steps of a target per unit of the alphabet. Finer codes need finer costs."""
    return min(256, 32 << program.bits)


def _close_ring(program: Program, search: Search, targets: np.ndarray) -> np.ndarray:
    """The last windows share bits with the first, so a path must end in the state that it starts from."""
    rows, width = targets.shape
    states = 1 << (program.window_bits - program.bits)

    def pinned(state: np.ndarray | int) -> np.ndarray:
        metrics = np.full((rows, states), INT16_MAX)
        metrics[np.arange(rows), state] = INT16_MIN
        return metrics

    if reach := min(search.seam, width):
        # Paths that start anywhere, a little before the seam, settle on a state there.
        around = np.concatenate([targets[:, -reach:], targets[:, :reach]], axis=1)
        totals, decisions = _viterbi(program, around, np.full((rows, states), INT16_MIN))
        seam, _ = _trace_back(program, decisions[reach:], totals.argmin(axis=1))
    else:
        # A short ring gives them no room to settle, so try every state.
        loops = [_viterbi(program, targets, pinned(state))[0][:, state] for state in range(states)]
        seam = np.argmin(np.array(loops) >> program.bits, axis=0)
    _, decisions = _viterbi(program, targets, pinned(seam))
    return _trace_back(program, decisions, seam)[1]


def _viterbi(program: Program, targets: np.ndarray, metrics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Path costs [rows, states], and each step's best symbol into each state [steps, rows, states].

    A window's first bits are its symbol. Without them it is the next state; without its last bits, the
    previous one. Metrics saturate at 16 bits and carry the symbol in their low bits, as in the kernels.
    """
    bits, branches, (rows, states) = program.bits, 1 << program.bits, metrics.shape
    window = np.arange(states * branches)
    points = program.points(window) * _resolution(program)
    decisions = np.empty((targets.shape[1], rows, states), np.uint8)
    refunded = np.zeros((rows, 1), np.int64)
    for step, target in enumerate(targets.T):
        metrics = metrics >> bits << bits
        misses = (target[:, None] - points).clip(INT16_MIN, INT16_MAX)
        costs = np.minimum(misses**2 >> 16, INT16_MAX >> bits) << bits
        refund = metrics.min(axis=1, keepdims=True) - INT16_MIN  # keeps the best path at the floor
        refunded += refund
        paths = np.tile(metrics, branches) + costs - refund + window % branches
        metrics = paths.clip(INT16_MIN, INT16_MAX).reshape(rows, states, branches).min(axis=2)
        decisions[step] = metrics % branches
    return metrics + refunded, decisions


def _trace_back(program: Program, decisions: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first state [rows] and the symbols [rows, steps] of the paths that end in `state`."""
    steps, rows, states = decisions.shape
    symbols = np.empty((rows, steps), np.int64)
    for step in reversed(range(steps)):
        symbols[:, step] = decisions[step, np.arange(rows), state]
        state = (state << program.bits | symbols[:, step]) % states
    return state, symbols
