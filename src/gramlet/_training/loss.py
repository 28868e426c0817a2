"""Cross-entropy of an output head, without ever holding all of its logits."""

from typing import Any

import torch
from torch import Tensor

from gramlet._decoder.decoder import Decoder
from gramlet._memory.timeline import Timeline
from gramlet._training.corpus import NO_TARGET, Batch

# Logits at a time. On a CPU they stay in cache, which makes the loss about three times as fast.
CPU_CHUNK_VALUES, GPU_CHUNK_VALUES = 2**20, 2**27
LEAST_CHUNK_TOKENS = 128  # or reading the head would outweigh multiplying by it


def summed_loss(model: Decoder, batch: Batch) -> Tensor:
    """In nats, over the tokens that have a target."""
    states = model.final_states(Timeline(batch.tokens, model.config.vocab_size, position_ids=batch.positions))
    scored = batch.targets != NO_TARGET
    return _HeadLoss.apply(
        states[scored], model.lm_head.weight, batch.targets[scored], torch.is_grad_enabled()
    )


class _HeadLoss(torch.autograd.Function):
    """Works out the gradients in the forward pass, while each chunk's probabilities are at hand."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, targets: Tensor, training: bool) -> Tensor:
        chunk = max(LEAST_CHUNK_TOKENS, (CPU_CHUNK_VALUES if head.is_cpu else GPU_CHUNK_VALUES) // len(head))
        total, of_states, of_head = states.new_zeros(()), torch.empty_like(states), torch.zeros_like(head)
        buffer = states.new_empty(min(chunk, len(states)), len(head))
        for part, wanted, of_part in zip(
            *(t.split(chunk) for t in (states, targets, of_states)), strict=True
        ):
            logits = torch.mm(part, head.T, out=buffer[: len(part)])
            logits -= logits.amax(dim=1, keepdim=True)
            total -= logits.gather(1, wanted[:, None]).sum()
            odds = logits.exp_()
            sums = odds.sum(dim=1, keepdim=True)
            total += sums.log().sum()
            if training:
                # The logits' gradient is odds / sums - one-hot. Dividing the small operands is cheaper.
                odds.scatter_add_(1, wanted[:, None], -sums)
                torch.mm(odds, head, out=of_part).div_(sums)
                of_head.addmm_(odds.T, part / sums)
        ctx.save_for_backward(of_states, of_head)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        of_states, of_head = ctx.saved_tensors
        return gradient * of_states, gradient * of_head, None, None
