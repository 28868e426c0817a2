"""A pre-norm transformer block, with rotary attention and SwiGLU, over one or more residual streams."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gramlet._memory.gated import GatedMemory
from gramlet._memory.timeline import Timeline

ROPE_BASE = 10_000.0

Injections = Mapping[str, Tensor]  # X-GRAM's signal for one block, by site


def rotations(positions: Tensor, head_size: int) -> Tensor:
    """[batch, new] -> unit complex numbers [batch, new, 1, head_size / 2], one per pair of channels."""
    frequencies = ROPE_BASE ** -(torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = positions[..., None, None] * frequencies
    return torch.polar(torch.ones_like(angles), angles)


def _rotate(states: Tensor, rotation: Tensor) -> Tensor:
    pairs = torch.view_as_complex(states.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(-2).to(states.dtype)


def _inject(states: Tensor, injections: Injections, site: str) -> Tensor:
    return states + injections[site] if site in injections else states


class Attention(nn.Module):
    def __init__(self, hidden: int, heads: int, key_value_heads: int) -> None:
        super().__init__()
        self.head_size = hidden // heads
        self.widths = [hidden, *[key_value_heads * self.head_size] * 2]
        self.qkv_proj = nn.Linear(hidden, sum(self.widths), bias=False)
        self.o_proj = nn.Linear(hidden, hidden, bias=False)

    def forward(self, states: Tensor, timeline: Timeline, rotation: Tensor, injections: Injections) -> Tensor:
        queries, keys, values = (
            _inject(projected, injections, site).unflatten(-1, (-1, self.head_size))
            for site, projected in zip("qkv", self.qkv_proj(states).split(self.widths, dim=-1), strict=True)
        )
        queries = _rotate(queries, rotation)  # [batch, new, heads, head size]
        keys = timeline.with_past((self, "keys"), _rotate(keys, rotation))
        values = timeline.with_past((self, "values"), values)
        heads = [tensor.transpose(1, 2) for tensor in (queries, keys, values)]
        if torch.is_autocast_enabled("cpu"):  # whose backward pass is several times slower in bfloat16
            heads = [tensor.float() for tensor in heads]
        with torch.autocast("cpu", enabled=False):
            attended = F.scaled_dot_product_attention(
                heads[0],
                heads[1],
                heads[2],
                timeline.visible,
                enable_gqa=bool(keys.shape[2] < queries.shape[2]),
            )
        return _inject(self.o_proj(attended.transpose(1, 2).flatten(-2)), injections, "o")


class FeedForward(nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias=False)
        self.up_proj = nn.Linear(hidden, intermediate, bias=False)
        self.down_proj = nn.Linear(intermediate, hidden, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(states)) * self.up_proj(states))


class StreamMixer(nn.Module):
    """A static hyper-connection: a sublayer reads a learned blend of the streams and writes to each."""

    def __init__(self, hidden: int, streams: int, sublayer: int, eps: float) -> None:
        super().__init__()
        # Sublayers start on different streams; with equal blends the streams would never part.
        self.read_weight = nn.Parameter(torch.eye(streams)[sublayer % streams, :, None].clone())
        self.write_weight = nn.Parameter(torch.ones(streams, 1))
        self.norm = nn.RMSNorm(hidden, eps)

    def read(self, hidden: Tensor) -> Tensor:
        return self.norm((hidden * self.read_weight).sum(dim=-2))

    def write(self, hidden: Tensor, update: Tensor) -> Tensor:
        return torch.addcmul(hidden, self.write_weight, update[..., None, :])


class Block(nn.Module):
    """Memory, attention, feed-forward. Hidden states are [batch, new, streams, hidden]."""

    def __init__(
        self, index: int, hidden: int, intermediate: int, heads: tuple[int, int], streams: int, eps: float
    ) -> None:
        """`heads` are those of the queries, and those of the keys and values."""
        super().__init__()
        self.attention_mixer = StreamMixer(hidden, streams, 2 * index, eps)
        self.attention = Attention(hidden, *heads)
        self.mlp_mixer = StreamMixer(hidden, streams, 2 * index + 1, eps)
        self.mlp = FeedForward(hidden, intermediate)

    def forward(self, hidden: Tensor, timeline: Timeline, rotation: Tensor, injections: Injections) -> Tensor:
        if "h" in injections:
            hidden = hidden + injections["h"][..., None, :]
        for child in self.children():  # a memory lies under the name that its family's checkpoints give it
            if isinstance(child, GatedMemory):
                hidden = child(hidden, timeline)
        attended = self.attention(self.attention_mixer.read(hidden), timeline, rotation, injections)
        hidden = self.attention_mixer.write(hidden, attended)
        return self.mlp_mixer.write(hidden, self.mlp(self.mlp_mixer.read(hidden)))
