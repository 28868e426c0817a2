"""GateRQ: read level 1 of every row, and deeper levels of those that will matter most.

A score depends on its own token and that token's past, and thresholds are fixed in advance. So no request
depends on its neighbours in a batch, or on later tokens. No shape depends on a score either: with the table
on a GPU, nothing here waits for it, and a CUDA graph can hold every step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from gramlet._memory.gated import GatedMemory
from gramlet._memory.longcat import LongCatMemory
from gramlet._memory.tables import TableEmbedding, lookup_type
from gramlet._pack.calibration import Calibration, RowCounts
from gramlet._pack.table import Table

GOLDEN_RATIO_32 = 0x9E3779B1
SILU_SLOPE = 0.5  # at zero
# The value is not yet projected when rows are scored. Trained rows line up with their projection, so it is
# larger than random rows would make it. This factor was chosen on testbeds apart from those reported.
ALIGNMENT = 4

Counts = RowCounts | tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Site:
    """Where a model reads one table, and how strongly its rows reach the residual streams."""

    embedding: TableEmbedding
    gains: Tensor  # [heads]: the norm of a head's value, per unit of its row's norm
    gated: bool
    ungated_norms: Tensor | None = None  # [streams]: of Qwen's convolution path, which renormalises the value

    def to(self, device: torch.device) -> "Site":
        ungated_norms = None if self.ungated_norms is None else self.ungated_norms.to(device)
        return replace(self, gains=self.gains.to(device), ungated_norms=ungated_norms)

    def score(
        self,
        policy: str,
        ids: Tensor,
        rows: Tensor,
        gate: Tensor | None,
        hidden: Tensor | None,
        counts: Counts,
    ) -> Tensor:
        """One for each of `ids`, [batch, new, heads] or [batch, new]. A higher score is read deeper.

        `rows` are from level 1, and so is `gate`, [batch, new, streams]; `hidden` has a further axis.
        """
        if policy == "random":
            return _scatter(ids)
        if policy == "frequency":
            return frequency_scores(ids, counts)
        if policy == "gate" and gate is not None:
            return _norms(gate)[..., None].expand(ids.shape)

        # Expected damage: how far the row's error moves each stream, relative to the stream that results.
        sizes = _norms(rows) * self.gains.to(rows.device)
        if gate is None or hidden is None:
            return sizes
        value_norm = vector_norm(sizes, dim=-1, keepdim=True).mul(ALIGNMENT).clamp_min(1e-30)
        reach = gate.float()
        if self.ungated_norms is not None:
            reach = reach.hypot(self.ungated_norms.to(rows.device) / value_norm)
        stream_norms = _norms(hidden).hypot(value_norm)
        return sizes * vector_norm(reach / stream_norms, dim=-1, keepdim=True)


@dataclass(frozen=True, eq=False)
class Budget:
    """The `Refiner` that reads each level whose threshold a lookup's score exceeds."""

    site: Site
    policy: str
    thresholds: Tensor  # rising, one for each deeper level; on the table's device
    counts: Counts
    recompute_gate: bool

    def first_rows(self, ids: Tensor) -> Tensor:
        return self.site.embedding.read(ids, level=1)

    def refine(self, ids: Tensor, rows: Tensor, gate: Tensor | None, hidden: Tensor | None) -> Tensor:
        scores = self.site.score(self.policy, ids, rows, gate, hidden, self.counts)
        table, device = cast(Table, self.site.embedding.table), self.site.embedding.table_device
        levels = torch.bucketize(scores.to(device).contiguous(), self.thresholds, out_int32=True).add_(1)
        # In place, unless the keys' projection has kept the rows for a backward pass.
        refined = rows.to(device, lookup_type(rows.dtype), copy=torch.is_grad_enabled())
        table._read(ids.to(device), refined, levels, refining=True)
        return refined.to(rows)


def set_budget(
    sites: Mapping[str, Site],
    calibration: Calibration,
    thresholds: np.ndarray,
    policy: str,
    recompute_gate: bool = False,
) -> None:
    for name, site in sites.items():
        # Whatever a score needs goes to the table's GPU now: a copy from the host would stall each step.
        device, counts = site.embedding.table_device, cast(Counts, calibration.counts[name])
        if policy == "frequency":
            counts = torch.as_tensor(counts[0], device=device), torch.as_tensor(counts[1], device=device)
        cuts = torch.tensor(thresholds, dtype=torch.float32, device=device)
        placed = site if device.type == "cpu" else site.to(device)
        site.embedding.refiner = Budget(placed, policy, cuts, counts, recompute_gate)


def _norms(vectors: Tensor) -> Tensor:
    """In float32. A GPU widens 16-bit values as it reads them, where `.float()` would first write a copy."""
    return vector_norm(vectors.float() if vectors.itemsize > 4 else vectors, dim=-1, dtype=torch.float32)


def _scatter(ids: Tensor) -> Tensor:
    """A number in [0, 1) for each row, the same in every batch."""
    return ((ids.long() & 0x7FFFFFFF) * GOLDEN_RATIO_32 & 0xFFFFFFFF).float() / 2**32


def frequency_scores(ids: Tensor, counts: Counts) -> Tensor:
    """A row's count, and a fraction to break the many ties."""
    seen, times = (part if isinstance(part, Tensor) else torch.from_numpy(part) for part in counts)
    wanted = ids.to(seen).contiguous()
    places = torch.searchsorted(seen, wanted).clamp_max(len(seen) - 1)
    return times[places].where(seen[places] == wanted, 0).to(ids.device) + _scatter(ids)


@torch.no_grad()
def gated_site(
    embedding: TableEmbedding, layer: Any, project: Callable[[Tensor], Tensor], heads: int
) -> Site:
    """`project` takes a token's rows, [..., heads, width], to its value."""
    gains, ungated_norms = _gains(project, heads, embedding), None
    if hasattr(layer, "conv1d"):
        taps = layer.conv1d.weight.float().flatten(1)
        channels = (1 + layer.norm_conv.weight.float()) * vector_norm(taps, dim=1) * SILU_SLOPE
        hidden_size = layer.value_proj.out_features
        ungated_norms = channels.view(-1, hidden_size).norm(dim=1)
    return Site(embedding, gains, True, ungated_norms)


@torch.no_grad()
def _gains(project: Callable[[Tensor], Tensor], heads: int, embedding: TableEmbedding) -> Tensor:
    """Measured by calling the projection, which works however its weight is quantised."""
    basis = torch.eye(heads * embedding.embedding_dim).to(embedding.weight)
    values = project(basis.unflatten(1, (heads, -1))).float()
    return values.view(heads, -1).square().sum(dim=1).div(embedding.embedding_dim).sqrt()


def decoder_sites(model: nn.Module) -> list[Site]:
    """Of gramlet's own layers, wherever they read a `Table`."""
    sites = []
    for layer in model.modules():
        if isinstance(layer, GatedMemory) and isinstance(layer.table, TableEmbedding):
            sites.append(gated_site(layer.table, layer, layer.value, layer.heads))
        elif isinstance(layer, LongCatMemory):
            for table, projection in zip(layer.embedders, layer.post_projs, strict=True):
                if isinstance(table, TableEmbedding):
                    sites.append(Site(table, _gains(projection, 1, table), gated=False))
    return sites
