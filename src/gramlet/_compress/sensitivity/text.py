"""Run a model on text, to find how it reads its tables and what loss other rows would cause."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gramlet._compress.sensitivity.metric import Metric
from gramlet._compress.sensitivity.probe import Probe, Rows
from gramlet._compress.sensitivity.sample import COUNTED_TOKENS, calibration_sample
from gramlet._errors import GramletError
from gramlet._hf.loading import load
from gramlet._pack.cost import USUAL_TYPE, Cost, Loss, Measure
from gramlet._scoring.comparison import Judge, compare
from gramlet._scoring.tasks import Encoding, task_of
from gramlet._sources.config import setting
from gramlet._sources.gguf.types import rounded
from gramlet._sources.matrix import Matrix
from gramlet._sources.tensors import Checkpoint
from gramlet._text.inputs import window_length
from gramlet._text.texts import Text
from gramlet._text.tokenizer import load_tokenizer
from gramlet._text.workloads import BATCH_LOGITS, Batch

# The most hidden values per batch, over all layers: for a backward pass, and for a KV cache.
BACKWARD_VALUES, CACHED_VALUES = 2**23, 2**27
MOST_BATCH_TOKENS = 512
REMEMBERED_OUTPUTS = 2**26  # values; caching the original model's outputs saves a second run
HEAD_GRADIENT_STRIDE = 3  # one batch in this many takes a gradient, since most of a head's metric needs none
INPUT_SHARE = 0.25  # the weight of reading a token, relative to predicting it


class ModelRun:
    """Holds the model and its `tables` in float32."""

    def __init__(self, checkpoint: Checkpoint, tables: Sequence[Matrix], texts: Sequence[Text]) -> None:
        self._task, tokenizer = task_of(checkpoint), load_tokenizer(checkpoint)
        self.measure: Measure = "cosine distance" if self._task.name == Encoding.name else "KL"
        self.probes = {table.name: Probe(table) for table in tables}
        with torch.inference_mode(False):
            model = load(checkpoint, self.probes, dtype="float32")
            self._model = model.requires_grad_(False).eval()
        for probe in self.probes.values():
            probe.watch(model)
        self._vocabulary = model.get_input_embeddings().num_embeddings
        # A transformer has about 12 × width parameters for each hidden value of a token.
        width = setting(checkpoint.config, "hidden_size", model.get_input_embeddings().embedding_dim)
        per_token = max(1, sum(parameter.numel() for parameter in model.parameters()) // (12 * width))
        most = min(MOST_BATCH_TOKENS, BACKWARD_VALUES // per_token, BATCH_LOGITS // 2 // self._vocabulary)
        self._batch_tokens = max(1, most)
        context = min(window_length(checkpoint, None, COUNTED_TOKENS), tokenizer.model_max_length)
        self._sample = calibration_sample(
            model, tokenizer, self._task, texts, context, self._vocabulary, CACHED_VALUES // per_token
        )
        self._judges: dict[int, Judge] = {}  # by a held-out batch's first item
        self._remembered = 0
        self._usual: dict[str, float] = {}
        self._observe()

    def metric(self, table: str, exact: np.ndarray) -> Metric | None:
        return self.probes[table].metric(exact, self._gradient_share)

    def importance(self, rows: int) -> np.ndarray:
        """Each token's share of the loss that errors cause, as [2, rows] for the two halves of the text."""
        counted = [self._counts(half) for half in np.array_split(self._sample.counted, 2)]
        total = _shares(self._variances) + INPUT_SHARE * _shares(self._reads) + _shares(np.array(counted))
        return np.pad(_shares(total), [(0, 0), (0, max(0, rows - self._vocabulary))])[:, :rows]

    def cost(self, trial: Mapping[str, Rows], max_kl: float | None) -> Cost:
        """The loss with these rows, on each kind of held-out text. Always pass the same table names."""
        if not self._usual:
            self._usual = self._losses({name: partial(_usual_rows, self.probes[name]) for name in trial})
        losses = (Loss(kind, loss, self._usual[kind]) for kind, loss in self._losses(trial).items())
        return Cost(self.measure, tuple(losses), max_kl)

    def _observe(self) -> None:
        batches = list(replace(self._sample.fitted, batch_tokens=self._batch_tokens).batches())
        stride = HEAD_GRADIENT_STRIDE if all(probe.is_head for probe in self.probes.values()) else 1
        sizes = [batch.inputs.numel() for batch in batches]
        self._gradient_share = sum(sizes[::stride]) / sum(sizes)
        self._variances, self._reads = np.zeros((2, 2, self._vocabulary))
        rng = torch.Generator().manual_seed(0)
        for number, batch in enumerate(batches):
            with torch.inference_mode(False), torch.set_grad_enabled(number % stride == 0):
                self._observe_batch(batch, rng)

    def _observe_batch(self, batch: Batch, rng: torch.Generator) -> None:
        """Backpropagate a random score, whose gradient g with respect to a row has E[gᵀg] = the metric."""
        outputs, halves = self._task.outputs(self._model, batch), batch.items % 2
        if outputs.isnan().any() or outputs.isposinf().any():
            raise GramletError("its outputs on the calibration text are not finite")
        for half, tokens in zip(halves, batch.inputs.numpy(), strict=True):
            self._reads[half] += self._counts(tokens)
        if self.measure == "KL":
            probabilities = outputs.detach().softmax(dim=-1)
            drawn = _draw(probabilities.flatten(0, 1), rng) if outputs.requires_grad else None
            variances = probabilities.addcmul_(probabilities, probabilities, value=-1)
            for half, own in zip(halves, variances.sum(dim=1).numpy(), strict=True):
                self._variances[half, : len(own)] += own[: self._vocabulary]
            for probe in self.probes.values():
                probe.note_predictions(batch.places, variances.flatten(0, 1))
            del probabilities, variances
            if drawn is not None:
                nn.functional.cross_entropy(outputs.flatten(0, 1), drawn, reduction="sum").backward()
        elif outputs.requires_grad:
            directions = nn.functional.normalize(outputs, dim=-1)
            (directions * torch.randn(directions.shape, generator=rng)).sum().backward()

    def _counts(self, tokens: np.ndarray) -> np.ndarray:
        return np.bincount(tokens, minlength=self._vocabulary)

    def _losses(self, trial: Mapping[str, Rows]) -> dict[str, float]:
        held_out, kinds = (
            replace(self._sample.held_out, batch_tokens=self._batch_tokens),
            np.array(self._sample.kinds),
        )
        runners = [("the pack", partial(self._outputs, trial))]
        (tallies,) = compare(runners, self._judge, held_out, lambda tokens: None)
        return {
            kind: float(f"{self._task.mean_loss(tallies.only(np.flatnonzero(kinds == kind))):.4g}")
            for kind in dict.fromkeys(self._sample.kinds)
        }

    def _judge(self, outputs: Tensor, batch: Batch) -> Judge:
        if (judge := self._judges.get(int(batch.items[0]))) is None:
            judge = self._task.judge_by(self._outputs({}, batch), batch)
            if self._remembered + outputs.numel() <= REMEMBERED_OUTPUTS:
                self._judges[int(batch.items[0])] = judge
                self._remembered += outputs.numel()
        return judge

    def _outputs(self, trial: Mapping[str, Rows], batch: Batch) -> Tensor:
        for name, probe in self.probes.items():
            probe.on_trial = trial.get(name)
        return self._task.outputs(self._model, batch)


def _draw(probabilities: Tensor, rng: torch.Generator) -> Tensor:
    """Sample one token per row. `torch.multinomial` would draw a random number for every entry."""
    sums = probabilities.cumsum(dim=1)
    return torch.searchsorted(sums, sums[:, -1:] * torch.rand(len(sums), 1, generator=rng))[:, 0]


def _shares(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=1, keepdims=True).clip(min=1e-30)


def _usual_rows(probe: Probe, ids: np.ndarray) -> np.ndarray:
    return rounded(probe.values[ids], USUAL_TYPE)
