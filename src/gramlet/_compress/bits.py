"""Find the fewest bits at which a pack's measured loss stays within its bound."""

import math
from collections.abc import Callable, Sequence

from gramlet._pack.cost import Cost

# The share of the bound to aim for on held-out text. Real text has more rare words, so it needs a margin.
TARGET_SHARE = 0.8
FIRST_BITS = 2.5
RATES = [sixteenths / 16 for sixteenths in range(16, 97)]


def fewest_bits(cost_at: Callable[[float], Cost], rates: Sequence[float]) -> tuple[float, Cost]:
    """Choose among the ascending `rates`, or take the last if none passes. Each try runs the model."""
    costs: dict[float, Cost] = {}
    left, bits = list(rates), FIRST_BITS
    while left:
        bits = next((rate for rate in left if rate >= bits), left[-1])
        costs[bits] = cost_at(bits)
        excess = costs[bits].share_of_bound / TARGET_SHARE
        guess = bits + math.log(max(excess, 1e-9), 4)  # each bit cuts the loss to a quarter
        if excess > 1:
            left = [rate for rate in left if rate > bits]
        elif guess > bits - 0.15:  # within the noise of one measurement
            break
        else:
            left = [rate for rate in left if guess <= rate < bits]
        bits = guess + 0.03  # a miss costs one more pass
    passed = [bits for bits, cost in costs.items() if cost.share_of_bound <= TARGET_SHARE]
    bits = min(passed, default=max(costs))
    return bits, costs[bits]
