"""The Conditional Program codec in plain NumPy. The kernels write and read exactly these bytes.

A record is a ring of bits and a bfloat16 gain. Windows onto the ring overlap, so every value can be
decoded at once, while choosing the bits takes a Viterbi search.
"""

import numpy as np
from ml_dtypes import bfloat16

from gramlet._codecs.program import CENTRED, GAIN_BYTES, Program, Search

INT16_MIN, INT16_MAX = -(2**15), 2**15 - 1
LARGEST_VALUE = float.fromhex("0x1.f8p127")  # stays finite through rounding to bfloat16


def decode(program: Program, records: np.ndarray, means: np.ndarray) -> np.ndarray:
    """records: uint8 [rows, record bytes]; means: each row's own, [rows, width]. Gives float32."""
    stored = records[:, -GAIN_BYTES:].copy().view("<u2")
    gains = (stored & (CENTRED - 1)).view(bfloat16).astype(np.float32)
    rows = gains * program.levels(windows(program, records, means.shape[1])).astype(np.float32)
    return np.where(stored & CENTRED, rows + means, rows)


def windows(program: Program, codes: np.ndarray, width: int) -> np.ndarray:
    ring = np.unpackbits(codes, axis=1, count=program.bits * width, bitorder="little")
    starts = program.bits * np.arange(width)
    return sum(
        (
            ring[:, (starts + bit) % ring.shape[1]].astype(np.int64) << bit
            for bit in range(program.window_bits)
        ),
        start=np.zeros((len(codes), width), np.int64),
    )


def encode(program: Program, search: Search, rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    """rows and their means: finite float32 [rows, width]. Gives records."""
    width = rows.shape[1]
    plain = rows.astype(np.float64)
    # A row is centred only if that shortens it. Zero and tiny rows would otherwise drown in the mean.
    centred = _energy(plain - means) < _energy(plain)
    values = np.where(centred, plain - means, plain)
    energy = _energy(values)

    wanted_rms = float(np.float32(search.input_rms)) * _resolution(program)
    scale = wanted_rms / np.sqrt(np.where(energy > 0, energy, np.inf) / width)
    targets = (values * scale).astype(np.int64).clip(-INT16_MAX, INT16_MAX)
    symbols = _close_ring(program, search, targets)
    ring = symbols[:, :, None] >> np.arange(program.bits) & 1
    codes = np.packbits(ring.reshape(len(rows), -1), axis=1, bitorder="little")

    # Restore the norm, short of overflow.
    levels = program.levels(windows(program, codes, width))
    ceiling = LARGEST_VALUE**2 / (levels**2).max(axis=1, keepdims=True)
    gains = np.sqrt(np.minimum(energy / _energy(levels), ceiling)).astype(np.float32).astype(bfloat16)
    stored = (gains.view(np.uint16) | centred * CENTRED).astype("<u2")
    return np.concatenate([codes, stored.view(np.uint8)], axis=1)


def _energy(rows: np.ndarray) -> np.ndarray:
    return (rows**2).sum(axis=1, keepdims=True)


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
    levels = program.levels(window) * _resolution(program)
    decisions = np.empty((targets.shape[1], rows, states), np.uint8)
    refunded = np.zeros((rows, 1), np.int64)
    for step, target in enumerate(targets.T):
        metrics = metrics >> bits << bits
        misses = (target[:, None] - levels).clip(INT16_MIN, INT16_MAX)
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
