"""X-GRAM: routed token tables, read through gated short convolutions and added at several sites of a block.

The signal depends on token ids alone. Its only state is the last few of them, and every row that a pass
will need is known before its first block runs.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from gramlet._errors import GramletError
from gramlet._families.xgram.config import XGramConfig, parse_config, spelled_out
from gramlet._families.xgram.routing import (
    MULTIPLIERS,
    Routing,
    adjusted,
    balance_buckets,
    checked_counts,
    table_rows,
)
from gramlet._memory.history import TokenHistory
from gramlet._memory.layer import Memory, Shape, Sizes
from gramlet._memory.module import MemoryModule, Signal, model_shape
from gramlet._memory.tables import NewTable, refiner_of, trainable_table, unallocated_table
from gramlet._memory.views import RouteTable, View, Window
from gramlet._nn.embedding import TableEmbedding, check_shape
from gramlet._pack.pack import Pack
from gramlet._sources.config import Config, setting
from gramlet._util.arguments import Location


class XGram(MemoryModule, Memory):
    """An X-GRAM memory for all blocks of a model: token tables that are read through short convolutions.

    Rare tokens share rows. The signal is multiplied by the buffer `warmup`, which is 1 by default. To fade
    the memory in, increase `warmup` from 0 to 1 during training.

    Args:
        config: An `XGramConfig`. The default is the preset "1x", which enters the model at site "v".
        token_counts: How often each id occurs in the training text. If you leave it out, load a state dict
            before you use the memory.
        vocab_size: The size of the vocabulary. The default is the length of `token_counts`.
        blocks, hidden_size: The number of blocks and the hidden size of the model.
        attention_heads, key_value_heads, head_size: The shape of the attention. It is needed only if the keys
            and values are not as wide as the hidden size.
        end_token: The id or ids that end a document. No convolution crosses the end of a document.
        sparse: Whether the tables get sparse gradients. torch cannot compile or clip sparse gradients.
        pack: A pack to read the tables from, so that no table is allocated. Afterwards, load a state dict
            that was saved with the same pack.
        new_table: A function that creates a table, given its number of rows, its width, and the standard
            deviation of its initial values.
    """

    title, key, table_rate = "X-GRAM", "xgram", 10
    sizes = ("memory_layers", "xgram")
    folds_tables = True
    token_counts: Tensor
    bucket_sizes: Tensor
    warmup: Tensor

    def __init__(
        self,
        config: XGramConfig | None = None,
        token_counts: Any = None,
        *,
        vocab_size: int | None = None,
        blocks: int,
        hidden_size: int,
        attention_heads: int = 1,
        key_value_heads: int | None = None,
        head_size: int | None = None,
        end_token: int | Sequence[int] | None = None,
        sparse: bool = False,
        pack: Pack | Location | None = None,
        new_table: NewTable = trainable_table,
    ) -> None:
        super().__init__()
        counts = None if token_counts is None else checked_counts(token_counts)
        if vocab_size is None:
            if counts is None:
                raise GramletError("X-GRAM needs token_counts, or else vocab_size and a state to load")
            vocab_size = len(counts)
        heads = attention_heads, key_value_heads, head_size
        self.shape = shape = model_shape(vocab_size, blocks, hidden_size, *heads, end_token)
        self.config = config = adjusted(parse_config(config or XGramConfig()), vocab_size)
        self.settings = spelled_out(config, blocks)
        self.register_buffer("warmup", torch.ones((), device="cpu"), persistent=False)
        self.register_buffer("token_counts", torch.zeros(vocab_size, dtype=torch.int64))
        self.register_buffer("bucket_sizes", torch.zeros(config.buckets, dtype=torch.int64))
        self.route_tables = nn.ModuleDict()
        self.register_load_state_dict_post_hook(XGram._after_loading)

        rows, spread = table_rows(config, vocab_size), round(math.sqrt(2 / (5 * hidden_size)), 3)

        def view(width: int, kernel: int) -> View:
            table = (new_table if pack is None else unallocated_table)(rows, width, spread)
            return View(table, rows, width, kernel, config.hashing, spread)

        self.layers = nn.ModuleDict()
        for block in self.settings["layers"]:
            self.layers[str(block)] = nn.ModuleDict(
                {
                    site: nn.ModuleList(view(shape.width(site), kernel) for kernel in kernels)
                    for site, kernels in self.settings["views"].items()
                }
            )
        self._set_tables(sparse, pack)
        if counts is not None:
            self.route_by(counts)

    @staticmethod
    def config_keys(sizes: Sizes, tokenizer: Tokenizer, eos: int) -> dict[str, Any]:
        xgram = sizes.xgram or XGramConfig()
        if sizes.memory_layers:
            if xgram.layers is not None:
                raise GramletError("memory_layers and xgram.layers say the same thing: give one of them")
            xgram = replace(xgram, layers=sizes.memory_layers)
        # With half as many, two value views are as wide as the model, which is what "1x" stands for.
        halved = sizes.attention_heads if sizes.attention_heads % 2 else sizes.attention_heads // 2
        return {
            "num_key_value_heads": sizes.key_value_heads or halved,
            "xgram": spelled_out(xgram, sizes.layers),
        }

    @classmethod
    def build(
        cls, config: Config, shape: Shape, tokenizer: Tokenizer, new_table: NewTable
    ) -> dict[str, Self]:
        return {"xgram": cls(parse_config(setting(config, "xgram")), **shape.keywords(), new_table=new_table)}

    @property
    def reach(self) -> int:
        """How many tokens, the current one included, the signal depends on."""
        return max(1, *(max(kernels) for kernels in self.settings["views"].values()))

    @property
    def routing(self) -> Routing:
        return Routing(self.config, self.token_counts.cpu().numpy(), self.bucket_sizes.cpu().numpy())

    def route_by(self, counts: np.ndarray) -> None:
        if len(counts) != self.shape.vocabulary:
            raise GramletError(f"token_counts covers {len(counts):,} tokens, not {self.shape.vocabulary:,}")
        self.bucket_sizes.copy_(torch.from_numpy(balance_buckets(self.config, counts)))
        self.token_counts.copy_(torch.from_numpy(counts))
        self._after_loading()

    def _after_loading(self, *_: object) -> None:
        """Compute the routes now, because a compiled pass cannot."""
        if self.token_counts.is_meta or (self.config.hashing and not self.bucket_sizes.any()):
            return  # the state had no counts
        routing, pairs = self.routing, {number % len(MULTIPLIERS) for _, _, number, _ in self.views()}
        for pair, folded in itertools.product(pairs, (False, True)):
            routes = RouteTable(routing.routes(pair, folded))
            self.route_tables[f"{pair} {folded}"] = routes.to(self.token_counts.device, self.warmup.dtype)
        self.check_served_tables()

    def routes_of(self, view: View, number: int) -> Any:
        if not self.route_tables:
            raise GramletError(
                "this X-GRAM has not assigned rows to tokens: pass token_counts, or load a state dict"
            )
        return self.route_tables[f"{number % len(MULTIPLIERS)} {view.folded}"]

    def sites(self, block: int) -> dict[str, Any]:
        return dict(self.layers[str(block)].named_children()) if str(block) in self.layers else {}

    def views(self) -> Iterator[tuple[int, str, int, View]]:
        # Yields each view with its block, its site, and its index at that site.
        for block in self.settings["layers"]:
            for site, views in self.sites(block).items():
                yield from ((block, site, number, view) for number, view in enumerate(views))

    def scale(self, block: int, site: str) -> Tensor:
        # Returns the factor for a view's output, apart from the view's own strength.
        depth = block + 1 if self.config.depth_scale else 1
        return self.warmup * math.sqrt(depth / len(self.settings["views"][site]))

    def views_by_table(self) -> dict[str, View]:
        return {
            f"xgram.layers.{block}.{site}.{n}.table.weight": view for block, site, n, view in self.views()
        }

    def tables(self) -> list[nn.Module]:
        return [view.table for *_, view in self.views()]

    def table_ids(self, history: TokenHistory) -> list[Tensor]:
        routes = [self.routes_of(view, number) for _, _, number, view in self.views()]
        ids = {own: own.rows[history.tokens] for own in set(routes)}
        return [ids[own] for own in routes]

    def check_served_tables(self) -> None:
        rows = len(self.routing.folds.rows)
        for name, view in self.views_by_table().items():
            if isinstance(view.table, TableEmbedding):
                check_shape(name, view.table.table, (rows, view.width))

    def gains(self, table: TableEmbedding) -> Tensor:
        block, site, _, view = next(found for found in self.views() if found[-1].table is table)
        return view.strength.detach().abs()[None] * self.scale(block, site)

    def signal(self, history: TokenHistory) -> "XGramSignal":
        return XGramSignal(self, history)


class XGramSignal(Signal):
    """Creating the signal starts prefetching the rows of every block from disk."""

    def __init__(self, memory: XGram, history: TokenHistory) -> None:
        super().__init__(memory.shape, history)
        self._memory, self._window = memory, Window(history, memory.reach, memory.shape.end_tokens)
        self._reads: dict[RouteTable, tuple[Tensor, Tensor]] = {}
        for _, _, number, view in memory.views():
            table: Any = view.table.table if view.folded else None
            if self._window.is_distinct and getattr(table, "placement", None) == "disk":
                rows, weights = self._reads_of(view, number)
                table.prefetch(rows[weights > 0].cpu(), level=refiner_of(view.table) and 1)

    def for_states(self, block: int, site: str, states: Tensor) -> Tensor | None:
        return self.at(block, (site, "qk") if site in "qk" else (site,)).get(site)

    def outputs(self, block: int, site: str) -> list[Tensor]:
        """What each view of a site adds, [batch, new, width]."""
        scale, views = self._memory.scale(block, site), self._memory.sites(block)[site]
        return [
            view(*self._reads_of(view, number), self._window) * (view.strength * scale.to(view.strength))
            for number, view in enumerate(views)
        ]

    def at(self, block: int, sites: Sequence[str]) -> dict[str, Tensor]:
        """The signals to add in a block, by site. Each is [batch, new, width]."""
        shape, present = self.shape, self._memory.sites(block)
        added: dict[str, Tensor] = {}
        for site in (site for site in sites if site in present):
            first, *others = self.outputs(block, site)
            signal = sum(others, first)
            for target in ("q", "k") if site == "qk" else (site,):
                added[target] = added[target] + signal if target in added else signal
        if "q" in added:  # all query heads of a group share the signal of their key-value head
            heads = added["q"].unflatten(-1, (shape.key_value_heads, -1))
            added["q"] = heads.repeat_interleave(shape.query_heads // shape.key_value_heads, -2).flatten(-2)
        return added

    def _reads_of(self, view: View, number: int) -> tuple[Tensor, Tensor]:
        if (routes := self._memory.routes_of(view, number)) not in self._reads:
            self._reads[routes] = routes(self._window.tokens)
        rows, weights = self._reads[routes]
        return rows.to(view.strength.device), weights.to(view.strength)
