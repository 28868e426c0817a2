"""The loss that a pack causes in its model, and the bound that `compress` and `eval` compare it with."""

from dataclasses import dataclass
from typing import Literal

USUAL_TYPE = "Q4_0"  # the type that a user would otherwise choose
MAX_KL = 0.1  # nats per token; Q4_0's loss is not enough as a bound, since Q4_0 ruins some models
LEAST_BOUND = 1e-6  # below this, float32's own rounding shows

Measure = Literal["KL", "cosine distance"]


@dataclass(frozen=True)
class Loss:
    """The loss on one kind of text."""

    text: str
    pack: float
    usual: float | None  # with the same tables in USUAL_TYPE

    def bound(self, max_kl: float | None = None) -> float:
        if max_kl is not None:
            return max_kl
        return MAX_KL if self.usual is None else min(max(self.usual, LEAST_BOUND), MAX_KL)


@dataclass(frozen=True)
class Cost:
    measure: Measure
    losses: tuple[Loss, ...]
    max_kl: float | None = None  # replaces the default bound

    def __post_init__(self) -> None:
        if not self.losses:
            raise ValueError("a cost needs a loss on some text")

    @property
    def worst(self) -> Loss:
        """The loss that is largest relative to its bound."""
        return max(self.losses, key=self._share_of_bound)

    @property
    def share_of_bound(self) -> float:
        return self._share_of_bound(self.worst)

    @property
    def limit(self) -> float:
        return MAX_KL if self.max_kl is None else self.max_kl

    @property
    def is_harmful(self) -> bool:
        return any(loss.pack > self.limit for loss in self.losses)

    def _share_of_bound(self, loss: Loss) -> float:
        return loss.pack / max(loss.bound(self.max_kl), LEAST_BOUND)

    def verdict(self) -> str:
        """The verdict, in plain sentences."""
        loss = max(self.losses, key=lambda loss: loss.pack) if self.is_harmful else self.worst
        found, limit = f"Its {self.measure} is {loss.pack:.3g} on {loss.text}", f"the limit of {self.limit:g}"
        usual = None if loss.usual is None else f"{USUAL_TYPE}'s {loss.usual:.3g}"
        if self.share_of_bound <= 1:
            bounds = [usual] if usual and self.max_kl is None else []
            bounds += [limit] if self.measure == "KL" or not bounds else []
            others = " On all other kinds of text, it passes more easily." if self.losses[1:] else ""
            return f"The pack is good. {found}, which is below {' and '.join(bounds)}.{others}"
        if self.is_harmful:
            return f"The pack harms the model. {found}, which is above {limit}."
        return f"The pack is usable, but worse than {USUAL_TYPE}. {found}, which is above {usual}."
