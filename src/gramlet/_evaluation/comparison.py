"""One model under many tables. Each batch runs under all of them in turn, so no logits are kept."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gramlet._errors import GramletError
from gramlet._evaluation import statistics
from gramlet._text.facts import Fact
from gramlet._text.workloads import Workload

CHUNK_LOGITS = 2**18  # compared at a time, to stay in the cache
EXAMPLES = 20


class Tallies(NamedTuple):
    """Sums over the predicted tokens of each item, [items]."""

    kl: np.ndarray  # of the variant from the original, in nats
    agreed: np.ndarray  # the likeliest token is the original's
    surprise: np.ndarray  # negative log-likelihood
    correct: np.ndarray  # the likeliest token is the target
    predicted: np.ndarray  # how many there are


Runner = Callable[[Tensor, int], Tensor]  # tokens -> the logits of the last so many


@torch.inference_mode()
def compare(runners: Sequence[Runner], workload: Workload, advance: Callable[[int], object]) -> list[Tallies]:
    """The first runner is the original."""
    sums = np.zeros((len(runners), len(Tallies._fields), len(workload.items)))
    for batch in workload.batches():
        for index, run in enumerate(runners):
            logits = run(batch.inputs, batch.targets.shape[1]).flatten(0, 1)
            if index == 0:
                reference = logits.float().log_softmax(dim=-1)
            step, targets = (
                max(1, CHUNK_LOGITS // logits.shape[-1]),
                batch.targets.flatten().to(logits.device),
            )
            chunks = map(_token_figures, reference.split(step), logits.split(step), targets.split(step))
            figures = torch.cat(list(chunks), dim=1).unflatten(1, batch.targets.shape)
            sums[index][:, batch.items] = figures.cpu().double().sum(dim=-1).numpy()
            advance(batch.inputs.numel())
    if not np.isfinite(sums).all():
        raise GramletError("the model gave logits that are not finite")
    return [Tallies(*variant) for variant in sums]


def _token_figures(reference: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    own, expected = logits.float().log_softmax(dim=-1), reference.exp()
    kl = (expected * (reference - own)).where(expected > 0, 0).sum(dim=-1)
    best, surprise = own.argmax(dim=-1), -own.gather(1, targets[:, None])[:, 0]
    return torch.stack([kl, best == reference.argmax(dim=-1), surprise, best == targets, torch.ones_like(kl)])


def text_figures(own: Tallies, original: Tallies) -> dict[str, Any]:
    return {
        "kl": statistics.within(statistics.ratio(own.kl, own.predicted), 0),
        "agreement": statistics.within(statistics.ratio(own.agreed, own.predicted), 0, 1),
        "perplexity": statistics.exponential(statistics.ratio(own.surprise, own.predicted)),
        "perplexity_ratio": statistics.exponential(
            statistics.ratio(own.surprise - original.surprise, own.predicted)
        ),
    }


class FactScorer:
    """A fact is recalled if greedy decoding would begin with one of its answers."""

    def __init__(self, facts: Sequence[Fact], workload: Workload, original: Tallies) -> None:
        self._facts, self._units = facts, np.array([item.unit for item in workload.items])
        self._first_answers = np.searchsorted(self._units, np.arange(len(facts)))
        self._original_tallies, self._original = original, self.recalled(original)
        self.groups = _popularity_groups(facts)

    def recalled(self, tallies: Tallies) -> np.ndarray:
        return np.bincount(self._units, tallies.correct == tallies.predicted) > 0

    def figures(self, tallies: Tallies) -> dict[str, Any]:
        recalled = self.recalled(tallies)
        kl, count = tallies.kl[self._first_answers], tallies.predicted[self._first_answers]

        def of(members: np.ndarray | slice) -> dict[str, Any]:
            return {
                "kl": statistics.within(statistics.ratio(kl[members], count[members]), 0),
                "recall": statistics.share(recalled[members]),
                "recall_lost": statistics.paired_loss(self._original[members], recalled[members])
                if tallies is not self._original_tallies
                else statistics.Estimate(value=0.0, low=0.0, high=0.0),
            }

        lost = (self._facts[unit] for unit in np.flatnonzero(self._original & ~recalled)[:EXAMPLES])
        return of(slice(None)) | {
            "by_popularity": {label: of(members) for label, members in self.groups.items()},
            "lost": [{"question": fact.question, "answer": fact.answers[0]} for fact in lost],
        }


def _popularity_groups(facts: Sequence[Fact]) -> dict[str, np.ndarray]:
    """By powers of ten, least popular first."""
    known = [fact.popularity for fact in facts]
    decades = np.array([-1 if value is None else int(math.log10(max(value, 1))) for value in known])
    groups = {
        f"{10**d if d else 0:,} to {10 ** (d + 1) - 1:,}": decades == d
        for d in sorted(set(decades.tolist()) - {-1})
    }
    return groups | ({"unknown": decades < 0} if groups and None in known else {})
