"""One optimisation step: AdamW for the backbone, and row-wise Adagrad for the rows that the batch read."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from gramlet._decoder.decoder import Decoder
from gramlet._errors import GramletError
from gramlet._memory.sparsity import gate_penalty, make_gates_sparse
from gramlet._training.adagrad import RowAdagrad
from gramlet._training.corpus import Batch
from gramlet._training.loss import summed_loss
from gramlet._training.ranks import ALONE, Ranks
from gramlet._training.settings import Settings
from gramlet._training.sharding import Shard, write_whole

WARMUP_SHARE, DECAY_SHARE = 0.03, 0.3  # of all steps; the rate is constant in between
MAX_GRADIENT_NORM = 1.0
EVEN_ROW_RMS = 0.2
UPDATE_BANDS = {"0": 0, "1 to 10": 10, "11 to 100": 100, "101 to 1,000": 1000, "over 1,000": math.inf}


class Trainer:
    """A model, its optimisers and the losses so far: all the state of a run.

    Each of several `ranks` has the whole backbone, its own rows of the tables, and a share of every batch.
    """

    def __init__(self, model: Decoder, settings: Settings, steps: int, ranks: Ranks = ALONE) -> None:
        self.model, self.steps, self._ranks = model, steps, ranks
        self._warmup = WARMUP_SHARE * steps if settings.warmup_steps is None else settings.warmup_steps
        self._decay = DECAY_SHARE * steps if settings.decay_steps is None else settings.decay_steps
        if settings.sparse_gates:
            make_gates_sparse(model, settings.hidden_size)
        self._pass_size, self._precision = settings.batch_size, getattr(torch, settings.precision)
        self.losses: list[float] = []  # one per finished step, in nats per token
        self._tables, parameters = model.tables(), dict(model.named_parameters())
        self._backbone = [parameter for name, parameter in parameters.items() if name not in self._tables]
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "backbone": torch.optim.AdamW(
                self._backbone,
                settings.learning_rate,
                betas=(0.9, 0.98),
                weight_decay=settings.weight_decay,
                fused=True,
            ),
            "tables": RowAdagrad(
                (parameters[name] for name in self._tables),
                settings.table_learning_rate,
                EVEN_ROW_RMS if settings.even_row_norms else None,
            ),
        }

    def step(self, batch: Batch) -> float:
        """Every rank is given the whole batch."""
        done, scored = len(self.losses), max(1, batch.scored)
        warmup = min(1, (done + 1) / max(1, self._warmup))
        if self.model.xgram:
            self.model.xgram.warmup = warmup
        own_loss = torch.zeros((), device=self.model.device)
        for own in self._passes(batch):
            part = summed_loss(self.model, own, self._precision) / scored
            (part + gate_penalty(self.model) * len(own.tokens) / len(batch.tokens)).backward()
            own_loss += part.detach()
        if not math.isfinite(loss := self._ranks.sum(own_loss).item()):
            raise GramletError(f"the loss is {loss} at step {done + 1}: lower the learning rates")
        self._sum_gradients()
        nn.utils.clip_grad_norm_(self._backbone, MAX_GRADIENT_NORM)
        rate_share = min(warmup, (self.steps - done) / self._decay) if self._decay else warmup
        for optimizer in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate_share
            optimizer.step()
            optimizer.zero_grad()
        self.losses.append(loss)
        return loss

    @torch.no_grad()
    def held_out_loss(self, batches: Sequence[Batch]) -> float:
        """In float32, whatever the precision of training."""
        total = sum(float(summed_loss(self.model, own)) for batch in batches for own in self._passes(batch))
        return float(self._ranks.sum(torch.tensor(total))) / max(1, sum(batch.scored for batch in batches))

    def _passes(self, batch: Batch) -> Iterator[Batch]:
        """This rank's share of each."""
        for tensors in zip(*(tensor.split(self._pass_size) for tensor in batch), strict=True):
            share = self._ranks.share(len(tensors[0]))
            yield Batch(*(tensor[share.start : share.stop].to(self.model.device) for tensor in tensors))

    def _sum_gradients(self) -> None:
        """Of the backbone, in one message. Those of the tables went to their owners in the backward pass."""
        if self._ranks.size > 1:
            gradients = [parameter.grad for parameter in self._backbone if parameter.grad is not None]
            summed = self._ranks.sum(torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, total in zip(gradients, summed.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(total.view_as(gradient))

    def row_updates(self) -> dict[str, dict[str, int]]:
        """For each table, how many rows have had each number of updates. Empty if they were not counted."""
        counts, tops = {}, torch.tensor(list(UPDATE_BANDS.values()))
        for name in self._tables:
            updates = self._optimizers["tables"].state[self.model.get_parameter(name)]["updates"].cpu()
            if self._ranks.any(bool(updates.isnan().any())):
                return {}
            rows = self._ranks.sum(torch.bucketize(updates, tops).bincount(minlength=len(tops)))
            counts[name] = dict(zip(UPDATE_BANDS, rows.tolist(), strict=True))
        return counts

    def save(self, path: Path) -> None:
        """The file does not depend on the number of ranks."""
        write_whole(self._state() | {"losses": torch.tensor(self.losses)}, path, self._ranks)

    def restore(self, path: Path) -> None:
        own, stored = self._state(), defaultdict[str, dict[str, Tensor]](dict)
        try:
            with safe_open(path, framework="pt") as file:
                self.losses = file.get_tensor("losses").tolist()
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    if isinstance(shard := own.get(name), Shard):
                        tensor = file.get_slice(name)[shard.first : shard.first + len(shard.rows)]
                    else:
                        tensor = file.get_tensor(name)
                    folder, _, leaf = name.rpartition("/")
                    stored[folder][leaf] = tensor if folder == "model" else tensor.clone()
        except SafetensorError as error:
            raise GramletError(f"cannot resume from {path}: {error}. Delete it to start again") from error
        self.model.load_state_dict(stored["model"])
        for index in range(len(self._tables)):  # a state may lack the counts, which then stay unknown
            rows = stored[f"tables/{index}"]
            rows.setdefault("updates", torch.full_like(rows["squares"], math.nan))
        for owner, optimizer in self._optimizers.items():
            state = optimizer.state_dict()
            state["state"] = {
                index: stored[f"{owner}/{index}"] for index in state["param_groups"][0]["params"]
            }
            optimizer.load_state_dict(state)

    def _state(self) -> dict[str, Tensor | Shard]:
        tensors: dict[str, Any] = {
            f"model/{name}": tensor for name, tensor in self.model.state_dict().items()
        }
        for owner, optimizer in self._optimizers.items():
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{owner}/{index}/{name}": tensor for name, tensor in state.items()}
        for index, (name, table) in enumerate(self._tables.items()):
            for key in (f"model/{name}", f"tables/{index}/squares", f"tables/{index}/updates"):
                tensors[key] = Shard.of(table, tensors[key])
        return tensors
