"""One optimisation step: AdamW for the backbone, and row-wise Adagrad for the rows that the batch read."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from gramlet._errors import GramletError
from gramlet._memory.checkpoint import write_tensors
from gramlet._memory.decoder import Decoder
from gramlet._training.corpus import NO_TARGET, Batch
from gramlet._training.settings import Settings

WARMUP_SHARE, DECAY_SHARE = 0.03, 0.3  # of all steps; the rate is constant in between
MAX_GRADIENT_NORM = 1.0
EVEN_ROW_RMS = 0.2


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad with one accumulator per row, for tables with sparse gradients.

    A step costs the same however large the table, and the state is 4 bytes per row where Adam's is twice
    the table. A row's first update has the RMS `lr`, so an n-gram seen a few times is still learned.
    With `row_rms`, every row is scaled to that RMS at the start and after each of its updates.
    """

    def __init__(self, tables: Iterable[Tensor], lr: float, row_rms: float | None = None) -> None:
        super().__init__([{"params": list(tables)}], {"lr": lr})
        self._row_rms = row_rms
        for table in self.param_groups[0]["params"]:
            self.state[table]["squares"] = table.new_zeros(len(table))
            self._even_out(table.detach())

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for table in self.param_groups[0]["params"]:
            if table.grad is None:
                continue
            gradient = table.grad.coalesce()  # one entry per distinct row
            ids, values = gradient.indices()[0], gradient.values()
            squares = self.state[table]["squares"]
            squares[ids] += _rms(values).square()
            rates = self.param_groups[0]["lr"] * (squares[ids] + 1e-30).rsqrt()
            rows = table.index_select(0, ids).addcmul_(values, rates[:, None], value=-1)
            table.index_copy_(0, ids, self._even_out(rows))

    def _even_out(self, rows: Tensor) -> Tensor:
        return rows.mul_(self._row_rms / _rms(rows)[:, None]) if self._row_rms else rows


def _rms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1) / math.sqrt(rows.shape[1])


class Trainer:
    """A model, its optimisers and the losses so far: all the state of a run."""

    def __init__(self, model: Decoder, settings: Settings, steps: int) -> None:
        self.model, self.steps = model, steps
        self.losses: list[float] = []  # one per finished step, in nats per token
        tables = model.tables()
        parameters = dict(model.named_parameters())
        self._backbone = [parameter for name, parameter in parameters.items() if name not in tables]
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "backbone": torch.optim.AdamW(
                self._backbone, settings.learning_rate, betas=(0.9, 0.98), weight_decay=0.01, fused=True
            ),
            "tables": RowAdagrad(
                (parameters[name] for name in tables),
                settings.table_learning_rate,
                EVEN_ROW_RMS if settings.even_row_norms else None,
            ),
        }

    def step(self, batch: Batch) -> float:
        tokens, positions, targets = (tensor.to(self.model.device) for tensor in batch)
        logits = self.model(tokens, position_ids=positions).logits
        total = F.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=NO_TARGET, reduction="sum"
        )
        loss = total / (targets != NO_TARGET).sum().clamp_min(1)
        if not loss.isfinite():
            raise GramletError(
                f"the loss is {loss.item()} at step {len(self.losses) + 1}: lower the learning rates"
            )
        loss.backward()
        nn.utils.clip_grad_norm_(self._backbone, MAX_GRADIENT_NORM)
        for optimizer in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * self._rate_share()
            optimizer.step()
            optimizer.zero_grad()
        self.losses.append(loss.item())
        return self.losses[-1]

    def _rate_share(self) -> float:
        done = len(self.losses)
        return min(
            (done + 1) / (WARMUP_SHARE * self.steps), 1, (self.steps - done) / (DECAY_SHARE * self.steps)
        )

    def save(self, path: Path) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for owner, optimizer in self._optimizers.items():
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{owner}/{index}/{name}": tensor for name, tensor in state.items()}
        write_tensors(tensors | {"losses": torch.tensor(self.losses)}, path)

    def restore(self, path: Path) -> None:
        try:
            tensors = load_file(path)
        except SafetensorError as error:
            raise GramletError(f"cannot resume from {path}: {error}. Delete it to start again") from error
        self.losses = tensors["losses"].tolist()
        self.model.load_state_dict(_under("model/", tensors))
        for owner, optimizer in self._optimizers.items():
            state = optimizer.state_dict()
            state["state"] = {
                index: {name: tensor.clone() for name, tensor in _under(f"{owner}/{index}/", tensors).items()}
                for index in state["param_groups"][0]["params"]
            }
            optimizer.load_state_dict(state)


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
