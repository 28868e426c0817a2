"""The search for a row's bits, in plain NumPy and in the kernels' own integer arithmetic."""

from dataclasses import dataclass

import numpy as np

from gramlet._codecs.program import Program, Search

INT16_MAX = 2**15 - 1
REFUND_EVERY = 4  # steps
# in target steps; under coarse metrics, a larger miss means that all paths may have saturated
FAR_MISS = 3200


@dataclass(frozen=True)
class Metrics:
    """How paths are scored. Sums saturate at `ceiling`, and their low `tag_bits` hold the last symbol."""

    ceiling: int
    tag_bits: int
    resolution: int  # steps of a target per unit of the alphabet
    largest_target: int


def fine_metrics(program: Program) -> Metrics:
    return Metrics(2**16 - 1, program.bits, min(256, 32 << program.bits), INT16_MAX)


def coarse_metrics(program: Program, search: Search) -> Metrics | None:
    """One byte per path, which is twice as fast. None for rates and windows that need finer costs."""
    if program.bits > 2 or program.window_bits < 8 or not search.seam:
        return None
    resolution = 20 * program.bits
    return Metrics(2**8 - 1, 0, resolution, (200 if program.bits == 1 else 160) * resolution)


def scaled_targets(search: Search, metrics: Metrics, values: np.ndarray) -> np.ndarray:
    """Scale float64 [rows, width] to integer steps of the alphabet."""
    energy = (values**2).sum(axis=1, keepdims=True)
    wanted_rms = float(np.float32(search.input_rms)) * metrics.resolution
    scale = wanted_rms / np.sqrt(np.where(energy > 0, energy, np.inf) / values.shape[1])
    return (values * scale).astype(np.int64).clip(-metrics.largest_target, metrics.largest_target)


def best_symbols(program: Program, search: Search, metrics: Metrics, targets: np.ndarray) -> np.ndarray:
    """Symbols [rows, width] whose points lie closest to the targets.

    The last windows share bits with the first, so a path must end in the state that it starts from.
    """
    trellis, (rows, width) = _Trellis(program, metrics), targets.shape
    if not search.seam:
        # A short ring gives paths no room to settle, so try every state.
        loops = []
        for state in range(trellis.states):
            paths, refunded, _ = trellis.advance(trellis.pinned(np.full(rows, state)), targets)
            loops.append(paths[:, state] + refunded >> metrics.tag_bits)
        return trellis.loop(np.argmin(loops, axis=0), targets)

    # Paths that start anywhere, a little before the seam, settle on a state there.
    anywhere = np.zeros((rows, trellis.states), np.int64)
    paths, _, _ = trellis.advance(anywhere, targets, start=max(0, width - search.seam))
    paths, _, choices = trellis.advance(paths, targets)
    seams, _ = trellis.trace_back(choices, (paths >> metrics.tag_bits).argmin(axis=1))
    # Paths to different end states mostly share their start. If the ring does not close, search again.
    starts, symbols = trellis.trace_back(choices, seams)
    unclosed = starts != seams
    symbols[unclosed] = trellis.loop(seams[unclosed], targets[unclosed])
    return symbols


class _Trellis:
    """A window minus its first symbol is the next state, and minus its last is the previous state."""

    def __init__(self, program: Program, metrics: Metrics) -> None:
        self.bits, self.metrics = program.bits, metrics
        self.states = 1 << (program.window_bits - program.bits)
        self.points = program.points(np.arange(1 << program.window_bits)) * metrics.resolution

    def pinned(self, states: np.ndarray) -> np.ndarray:
        return np.where(np.arange(self.states) == states[:, None], 0, self.metrics.ceiling)

    def loop(self, seams: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.trace_back(self.advance(self.pinned(seams), targets)[2], seams)[1]

    def advance(
        self, paths: np.ndarray, targets: np.ndarray, start: int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Path costs [rows, states], their refunds [rows], and the best symbols [width, rows, states]."""
        branches, tag, ceiling = 1 << self.bits, self.metrics.tag_bits, self.metrics.ceiling
        rows, width = targets.shape
        choices, refunded = np.zeros((width, rows, self.states), np.uint8), np.zeros(rows, np.int64)
        for step in range(start, width):
            paths = paths >> tag << tag
            if step % REFUND_EVERY == 0:  # so that few paths saturate
                refunded += paths.min(axis=1)
                paths -= paths.min(axis=1, keepdims=True)
            misses = (targets[:, step, None] - self.points).clip(-INT16_MAX - 1, INT16_MAX)
            costs = np.minimum(misses**2 >> 16, ceiling >> tag) << tag
            longer = (np.tile(paths, branches) + costs).reshape(rows, self.states, branches)
            longer = np.minimum(longer + np.arange(branches) % (1 << tag), ceiling)
            paths = longer.min(axis=2)
            choices[step] = paths % branches if tag else longer.argmin(axis=2)
        return paths, refunded, choices

    def trace_back(self, choices: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first state [rows] and the symbols [rows, width] of the paths that end in `state`."""
        width, rows, _ = choices.shape
        symbols = np.empty((rows, width), np.int64)
        for step in reversed(range(width)):
            symbols[:, step] = choices[step, np.arange(rows), state]
            state = (state << self.bits | symbols[:, step]) % self.states
        return state, symbols
