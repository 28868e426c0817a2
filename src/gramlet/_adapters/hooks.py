"""The hooks that add X-GRAM's signal to a transformers model.

A pass's signal travels down to each attention in the keyword arguments. So concurrent passes stay apart,
and gradient checkpointing, which replays a block with the same arguments, finds it again.
"""

import inspect
import json
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor, nn

from gramlet._adapters.history import keep_tokens, past_tokens
from gramlet._adapters.layouts import blocks_of, layout_of
from gramlet._errors import GramletError
from gramlet._families.xgram.config import XGramConfig, parse_config, spelled_out
from gramlet._memory.layer import Shape
from gramlet._memory.tables import NewTable, trainable_table
from gramlet._memory.timeline import Cache, Timeline
from gramlet._memory.xgram import Signal, XGram

PASS = "xgram_pass"
ATTENTION_SITES = ("q", "k", "qk", "v", "o")

Call = tuple[tuple[Any, ...], dict[str, Any]]
_attending = threading.local()  # .injections: those of the running attention that no projection has taken yet


class Pass(NamedTuple):
    signal: Signal
    tokens: Cache


class AdapterMemory(XGram):
    """Its state holds its settings too: Trainer resumes from the state alone, and would miss a change."""

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(json.dumps(self.settings).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        saved = spelled_out(parse_config(json.loads(bytes(state.tolist()))), self.shape.blocks)
        for name, value in self.settings.items():
            if saved[name] != value and name != "preset":
                raise GramletError(f"the saved memory has {name} {saved[name]}, and this one has {value}")


def new_memory(model: Any, config: XGramConfig, shape: Shape, new_table: NewTable = trainable_table) -> XGram:
    """One that adds nothing yet. It is in float32, whatever the model's type."""
    if hasattr(model, "xgram"):
        raise GramletError("this model has an X-GRAM memory already")
    memory = AdapterMemory(config, shape, new_table)
    for *_, view in memory.views():
        nn.init.zeros_(view.strength)
        cast(nn.Embedding, view.table).sparse = False  # stock optimisers and clipping take dense gradients
    return memory


def connect(model: Any, memory: XGram) -> None:
    layout, blocks, shape = layout_of(model), blocks_of(model), memory.shape
    devices = {name: next(blocks[int(name)].parameters()).device for name in memory.layers}
    if offloaded := [name for name, device in devices.items() if device.type == "meta"]:
        raise GramletError(f"block {offloaded[0]} is offloaded, and X-GRAM needs the blocks on their devices")
    for name, device in devices.items():
        memory.layers[name].to(device)
    model.xgram = memory.train(model.training)
    model.base_model.register_forward_pre_hook(partial(_begin_pass, model), with_kwargs=True)
    widths = {site: shape.width(site) for site in "kvo"} | {"q": shape.query_heads * shape.head_size}
    for index, block in enumerate(blocks):
        attention = block.get_submodule(layout.attention)
        block.register_forward_pre_hook(partial(_enter_block, index), with_kwargs=True)
        attention.register_forward_pre_hook(partial(_enter_attention, index), with_kwargs=True)
        attention.register_forward_hook(_leave_attention)
        for sites, name in layout.projections.items():
            inject = partial(_add_to_projection, {site: widths[site] for site in sites})
            attention.get_submodule(name).register_forward_hook(inject)


def _begin_pass(model: Any, base: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    memory = model.xgram
    _check_unchanged(model)
    given = dict(zip(inspect.signature(base.forward).parameters, arguments, strict=False)) | options
    ids, mask, positions = (given.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if ids is None:
        raise GramletError("X-GRAM looks its rows up by token, so it needs input_ids and not inputs_embeds")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise GramletError(
            "X-GRAM finds padding in an attention_mask of shape [batch, tokens]. It cannot read a prepared "
            "mask, such as generate makes for a static cache"
        )
    tokens = past_tokens(given.get("cache", given.get("past_key_values")))
    timeline = Timeline(ids, memory.shape.vocabulary, mask, positions, tokens, any_positions=True)
    timeline.commit()  # should the pass fail, the model's cache stays shorter, and crops the tokens again
    return arguments, options | {PASS: Pass(memory(timeline), tokens)}


def _check_unchanged(model: Any) -> None:
    if model.get_input_embeddings().num_embeddings != model.xgram.shape.vocabulary:
        raise GramletError("the embeddings were resized after X-GRAM was added: resize them first")
    if (
        model.training
        and hasattr(model, "peft_config")
        and any(p.requires_grad for p in model.xgram.parameters())
    ):
        raise GramletError(
            "X-GRAM and a peft adapter cannot train together, since each would save itself alone. "
            "Train one, save it, and then train the other"
        )


def _enter_block(index: int, block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    for injection in _pass_in(options, block).signal.at(index, ["h"]).values():
        arguments = (arguments[0] + injection.to(arguments[0]), *arguments[1:])
    return arguments, options


def _enter_attention(
    index: int, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Call:
    signal, tokens = _pass_in(options, module)
    if (model_cache := _cache_among([*arguments, *options.values()])) is not None:
        keep_tokens(model_cache, tokens)  # here, because the model may have made the cache itself
    _attending.injections = signal.at(index, ATTENTION_SITES)
    return arguments, {name: value for name, value in options.items() if name != PASS}


def _add_to_projection(
    widths: dict[str, int], module: nn.Module, arguments: object, output: Tensor
) -> Tensor:
    injections = getattr(_attending, "injections", {})
    if not injections.keys() & widths:
        return output
    parts = [
        part + injections.pop(site).to(part) if site in injections else part
        for site, part in zip(widths, output.split(list(widths.values()), dim=-1), strict=True)
    ]
    return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]


def _leave_attention(module: nn.Module, arguments: object, output: object) -> None:
    if _attending.injections:
        raise GramletError(
            f"{type(module).__name__} did not call the projection of site {min(_attending.injections)}, "
            "so X-GRAM's signal was left out. Was the projection replaced after the memory was added?"
        )


def _pass_in(options: dict[str, Any], module: nn.Module) -> Pass:
    if PASS not in options:
        raise GramletError(f"X-GRAM's signal did not reach {type(module).__name__}: call the whole model")
    return options[PASS]


def _cache_among(values: Iterable[object]) -> Any:
    return next((value for value in values if isinstance(value, transformers.Cache)), None)
