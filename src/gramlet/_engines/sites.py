"""Find where a model's n-gram memories read their tables, in gramlet's layers and transformers'."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gramlet._errors import GramletError
from gramlet._memory.gated import GatedMemory, signed_root_gate
from gramlet._memory.refinement import Site, decoder_sites, gated_site
from gramlet._memory.tables import Table, TableEmbedding
from gramlet._memory.xgram import XGram


def find_sites(model: nn.Module, tables: Mapping[str, Table]) -> dict[str, Site]:
    """The site of each of `tables` that is an n-gram memory's. Call it once for a model: it adds hooks."""
    sites = decoder_sites(model)
    for layer in model.modules():
        if isinstance(layer, XGram):
            sites += _xgram_sites(layer)
        table = getattr(getattr(layer, "ple_embedding", None), "ngram_embedding", None)
        if isinstance(table, TableEmbedding) and not isinstance(layer, GatedMemory):
            sites.append(_QwenHooks(layer, table).site)
    return {name: site for name, table in tables.items() for site in sites if site.embedding.table is table}


def _xgram_sites(memory: XGram) -> list[Site]:
    return [
        Site(view.table, view.strength.detach().abs()[None] * memory.scale(block, site), gated=False)
        for block, site, _, view in memory.views()
        if isinstance(view.table, TableEmbedding)
    ]


def require_sites(model: nn.Module, tables: Mapping[str, Table]) -> dict[str, Site]:
    sites = find_sites(model, tables)
    if others := [name for name in tables if name not in sites]:
        raise GramletError(f"a budget applies to n-gram memory, and {others[0]} is not a memory's table")
    return sites


class _QwenHooks:
    """Refines rows inside transformers' own PLE layer, which projects its keys before its value.

    The table gives level 1. Once the keys are normalised the gate is known, and the value's projection is
    handed deeper rows in place of those.
    """

    def __init__(self, layer: Any, table: TableEmbedding) -> None:
        heads = len(layer.ple_embedding.ngram_heads_offsets)
        self.site = gated_site(table, layer, lambda rows: layer.value_proj(rows.flatten(-2)), heads)
        self._layer, self._table = layer, table
        self._calls: dict[int, dict[str, Any]] = defaultdict(dict)  # what each thread's call has seen
        layer.register_forward_pre_hook(self._on_entry, with_kwargs=True)
        table.register_forward_hook(self._on_rows)
        layer.norm_key.register_forward_hook(self._on_keys)
        layer.value_proj.register_forward_pre_hook(self._on_value)

    @property
    def _seen(self) -> dict[str, Any]:
        return self._calls[threading.get_ident()]

    def _on_entry(self, layer: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self._table.refiner:
            self._seen.clear()
            self._seen["hidden"] = arguments[0] if arguments else options["hidden_states"]

    def _on_rows(self, table: nn.Module, arguments: tuple[Tensor], rows: Tensor) -> None:
        if self._table.refiner:
            self._seen["first"] = arguments[0], rows

    def _on_keys(self, norm: nn.Module, arguments: tuple[Tensor], keys: Tensor) -> Tensor | None:
        layer, refiner = self._layer, self._table.refiner
        if refiner is None or "first" not in self._seen:
            return None
        (ids, rows), hidden, streams = self._seen.pop("first"), self._seen["hidden"], (layer.hc_count, -1)
        with torch.no_grad():
            queries = layer.norm_query(hidden).unflatten(-1, streams)
            gate = signed_root_gate(keys.unflatten(-1, streams), queries, zero_is_positive=False)
        rows = refiner.refine(ids.to(keys.device), rows.to(keys.device), gate, hidden.unflatten(-1, streams))
        self._seen["refined"] = rows.flatten(-2)
        return norm(layer.key_proj(rows.flatten(-2))) if refiner.recompute_gate else None

    def _on_value(self, projection: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor] | None:
        if self._table.refiner is None:
            return None
        seen = self._calls.pop(threading.get_ident(), {})
        if "refined" not in seen:
            raise GramletError("this version of transformers projects Qwen's value before its gate is known")
        return (seen["refined"],)
