"""Qwen's PLE layer, with the parameter names of its checkpoints."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gramlet._checkpoints import qwen
from gramlet._checkpoints.config import Config, integer, setting
from gramlet._errors import GramletError
from gramlet._memory.gated import GatedMemory, cut_after_eos, signed_root_gate, xor_row_ids
from gramlet._memory.tables import NewTable, trainable_table
from gramlet._memory.timeline import Timeline


def end_token(config: Config) -> int:
    """The end-of-text id that cuts n-grams: the first, where a config lists several."""
    ids = setting(config, "eos_token_id")
    return integer(
        {"eos_token_id": ids[0] if ids and isinstance(ids, list) else ids}, "eos_token_id", least=0
    )


class PleEmbedding(nn.Module):
    """The hash and its table. Checkpoints store the hash's constants, and loading prefers those."""

    layer_multipliers: Tensor
    ngram_heads_vocab_sizes: Tensor
    ngram_heads_offsets: Tensor

    def __init__(self, config: Config, position: int, joined_width: int, new_table: NewTable) -> None:
        super().__init__()
        hashed = qwen.layer_hash(config, position)
        constants = (hashed.multipliers, hashed.head_sizes, hashed.offsets)
        for name, values in zip(qwen.HASH_TENSORS, constants, strict=True):
            self.register_buffer(name, torch.tensor(values))
        self.eos = end_token(config)
        width, remainder = divmod(joined_width, len(hashed.head_sizes))
        if remainder:
            raise GramletError(
                f"ple_embed_dim {joined_width} does not divide into {len(hashed.head_sizes)} heads"
            )
        rows = sum(hashed.head_sizes)
        rows += -rows % integer(config, "make_ngram_vocab_size_divisible_by", 128)
        self.ngram_embedding = new_table(rows, width)

    def row_ids(self, timeline: Timeline) -> Tensor:
        window = cut_after_eos(timeline.window(len(self.layer_multipliers)), self.eos, filler=self.eos)
        return xor_row_ids(
            window, self.layer_multipliers, self.ngram_heads_vocab_sizes, self.ngram_heads_offsets
        )


class StreamNorm(nn.Module):
    """RMS norm of each stream, [..., streams, hidden], whose gain is 1 + weight."""

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels))
        self.eps = eps

    def forward(self, states: Tensor) -> Tensor:
        gain = 1 + self.weight.float().view(states.shape[-2:])
        return (F.rms_norm(states.float(), states.shape[-1:], eps=self.eps) * gain).to(states.dtype)


class PleMemory(GatedMemory):
    """The memory at `position` in the sorted `ple_layer_ids`."""

    def __init__(self, config: Config, position: int, new_table: NewTable = trainable_table) -> None:
        super().__init__()
        self.streams, hidden = integer(config, "hc_count"), integer(config, "hidden_size")
        channels, joined_width = self.streams * hidden, integer(config, "ple_embed_dim", hidden)
        eps = setting(config, "rms_norm_eps", 1e-6)
        self.ple_embedding = PleEmbedding(config, position, joined_width, new_table)
        self.key_proj = nn.Linear(joined_width, channels, bias=False)
        self.value_proj = nn.Linear(joined_width, hidden, bias=False)
        self.norm_key = StreamNorm(channels, eps)
        self.norm_query = StreamNorm(channels, eps)
        self.norm_conv = StreamNorm(channels, eps)
        kernel, dilation = integer(config, "ple_conv_kernel_size", 4), integer(config, "ngram_size", 3)
        self.tap_ages = range((kernel - 1) * dilation, -1, -dilation)  # oldest first, as the weights lie
        self.conv1d = nn.ParameterDict({"weight": torch.zeros(channels, 1, kernel)})

    @property
    def table(self) -> nn.Module:
        return self.ple_embedding.ngram_embedding

    @property
    def heads(self) -> int:
        return len(self.ple_embedding.ngram_heads_offsets)

    @property
    def max_order(self) -> int:
        return len(self.ple_embedding.layer_multipliers)

    def row_ids(self, timeline: Timeline) -> Tensor:
        return self.ple_embedding.row_ids(timeline)

    def keys(self, rows: Tensor) -> Tensor:
        return self.key_proj(rows.flatten(-2)).unflatten(-1, (self.streams, -1))

    def gate(self, keys: Tensor, hidden: Tensor, timeline: Timeline) -> Tensor:
        return signed_root_gate(self.norm_key(keys), self.norm_query(hidden), zero_is_positive=False)

    def value(self, rows: Tensor) -> Tensor:
        return self.value_proj(rows.flatten(-2))

    def update(self, gate: Tensor, value: Tensor, timeline: Timeline) -> Tensor:
        gated = super().update(gate, value, timeline)
        # A depthwise convolution over gathered taps, which skip padding and stop at a sequence's start.
        taps = timeline.taps(self, self.norm_conv(gated).flatten(-2), self.tap_ages)
        convolved = (taps * self.conv1d["weight"][:, 0].T.contiguous()).sum(dim=-2)
        return gated + F.silu(convolved).view_as(gated)
