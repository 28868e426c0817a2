"""The memories that X-GRAM's authors compare with, on gramlet's decoder."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gramlet._decoder.decoder import Decoder
from gramlet._memory.deepseek import EngramMemory
from gramlet._memory.tables import trainable_table
from gramlet._memory.timeline import Timeline
from gramlet._sources.config import Config

TABLES_PER_BLOCK = 2
BALANCE_WEIGHT = 1e-4
ENGRAM_KERNEL = 4


class Retoken(nn.Module):
    """Each table rescales the feed-forward output, channel by channel."""

    def __init__(self, hidden: int, blocks: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.zeros(TABLES_PER_BLOCK, hidden))

    def forward(self, rows: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
        first, second = (1 + self.scales * F.normalize(rows, dim=-1, eps=1e-6)).unbind(dim=-2)
        return outputs * first * second


class Mort(nn.Module):
    """A router mixes the tables' rows, and the mix joins the block's output. Both tables are always kept."""

    def __init__(self, hidden: int, blocks: int) -> None:
        super().__init__()
        self.router = nn.Linear(hidden, TABLES_PER_BLOCK)
        nn.init.constant_(self.router.bias, -2)
        self.scale, self.damping = nn.Parameter(torch.zeros(hidden)), math.sqrt(2 * blocks)

    def forward(self, rows: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
        odds = self.router(inputs).sigmoid()
        if odds.requires_grad:
            # With every table kept, the balance loss is the weight times each token's summed odds, averaged.
            odds.register_hook(lambda gradient: gradient + BALANCE_WEIGHT / odds[..., 0].numel())
        mixed = (rows * (odds / odds.sum(dim=-1, keepdim=True))[..., None]).sum(dim=-2)
        return outputs + self.scale * F.normalize(mixed, dim=-1, eps=1e-6) / self.damping


class TokenTableDecoder(Decoder):
    """A decoder without memory, whose feed-forward layers each get two whole tables through `kind`."""

    def __init__(self, config: Config, tokenizer: object, kind: type[Retoken | Mort]) -> None:
        super().__init__(config, tokenizer)
        vocabulary, hidden = self.embed_tokens.weight.shape
        for block in self.layers:
            block.mlp.memory = kind(hidden, len(self.layers))
            block.mlp.tables = nn.ModuleList(
                trainable_table(vocabulary, hidden) for _ in range(TABLES_PER_BLOCK)
            )
            block.mlp.register_forward_hook(self._remember)

    def _remember(self, mlp: nn.Module, arguments: tuple[Tensor], outputs: Tensor) -> Tensor:
        rows = torch.stack([table(self._tokens) for table in mlp.tables], dim=-2)
        return mlp.memory(rows, arguments[0], outputs)

    def final_states(self, timeline: Timeline) -> Tensor:
        self._tokens = timeline.tokens
        return super().final_states(timeline)

    def tables(self) -> dict[str, nn.Module]:
        return {f"{name}.weight": module for name, module in self.named_modules() if ".tables." in name}


class ConvolvedEngram(EngramMemory):
    """Engram as in its paper, with the short convolution that DeepSeek's released model leaves out."""

    def __init__(self, config: Config, layer_id: int, token_map: Tensor) -> None:
        super().__init__(config, layer_id, token_map)
        self.conv_norm = nn.RMSNorm(config["hidden_size"], self.eps)
        # X-GRAM's authors start it as the identity. That would swamp this small model's stream.
        self.taps = nn.Parameter(torch.zeros(ENGRAM_KERNEL, config["hidden_size"]))

    def update(self, gate: Tensor, value: Tensor, timeline: Timeline) -> Tensor:
        gated = gate * value  # one stream
        earlier = timeline.taps(self, self.conv_norm(gated), range(ENGRAM_KERNEL))
        return (gated + F.silu((earlier * self.taps).sum(dim=-2)))[..., None, :]


def convolved_engram(config: Config, tokenizer: object) -> Decoder:
    model = Decoder(config, tokenizer)
    for index, block in enumerate(model.layers):
        block.engram = ConvolvedEngram(config, index, block.engram.hash.token_map)
    return model
