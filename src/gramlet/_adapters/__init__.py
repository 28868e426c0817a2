"""`add_memory` adds a memory to a pretrained transformers model. It imports torch only when called."""

import sys
from collections.abc import Mapping
from typing import Any

from gramlet._errors import GramletError
from gramlet._families.xgram.config import XGramConfig, parse_config
from gramlet._memory.engram_config import EngramConfig
from gramlet._util.arguments import refuse_unused, require_extra
from gramlet._util.files import format_bytes


def add_memory(
    model: Any,
    config: EngramConfig | XGramConfig,
    token_counts: Any = None,
    *,
    tokenizer: Any = None,
    sparse: bool = False,
    verbose: bool = True,
) -> Any:
    """Add an n-gram memory to a causal language model from transformers, and freeze the other weights.

    The model is changed in place and returned. Its logits do not change until the memory is trained. Inside
    `with model.disable_memory():`, the model runs without the memory.

    `save_pretrained` then writes only the memory, as an adapter that `load_model` and `compress` accept. If
    the model already has a peft adapter, that adapter stays trainable and is saved with the memory. The
    entire model is saved if you make all of it trainable, or if it was not loaded from a checkpoint.

    Args:
        model: The model, or a `PeftModel` that wraps it.
        config: An `EngramConfig` or an `XGramConfig`.
        token_counts: For X-GRAM, the training text as a string, a list of strings, or files. You can also
            pass the counts of its tokens, as an array indexed by id, or as a mapping from ids or tokens to
            counts.
        tokenizer: The model's tokenizer. By default, it is loaded from the model's checkpoint.
        sparse: Whether the tables get sparse gradients, which `gramlet.nn.RowOptimizer` accepts.
        verbose: Whether to print a summary of the memory to stderr.
    """
    require_extra()
    from gramlet._adapters import counts, layouts, memories, storage

    memory: memories.Adapter
    outer = model  # which may be a PeftModel
    model = outer.get_base_model() if hasattr(outer, "get_base_model") else outer
    shape = layouts.shape_of(model)
    storage.require_no_memory(model)
    if outer is not model and outer.active_peft_config.is_prompt_learning:
        raise GramletError(
            "a memory looks up its rows by token id, so it cannot be combined with a learned prompt"
        )
    try:
        if isinstance(config, EngramConfig):
            refuse_unused("on an Engram memory", token_counts=token_counts is not None)
            tokenizer = counts.own_tokenizer(model, tokenizer)
            memory = memories.EngramAdapter(config, shape, tokenizer)
        elif not isinstance(config, XGramConfig | Mapping):
            raise GramletError(f"the memory must be an EngramConfig or an XGramConfig, not {config!r}")
        elif token_counts is None:
            raise GramletError("X-GRAM needs token_counts to assign its rows: pass your training text")
        else:
            memory = memories.XGramAdapter(parse_config(config).for_adapter(), shape)
            memory.route_by(counts.by_id(token_counts, model, tokenizer))
    except RuntimeError as error:  # how torch reports a failed allocation
        raise GramletError(f"cannot allocate the memory; try smaller tables: {error}") from error
    for table in memory.tables_by_name().values():
        table.sparse = sparse
    storage.install(model, memory, outer=outer, tokenizer=tokenizer)
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    if verbose:
        print(_summary(memory, frozen), file=sys.stderr)
    return outer


def _summary(memory: Any, frozen: int) -> str:
    tables, blocks = [table.weight for table in memory.tables_by_name().values()], list(memory.layers)
    total, saved = sum(w.numel() for w in memory.parameters()), memory.state_dict().values()
    place = (
        "every block" if len(blocks) == memory.shape.blocks else _plural("block", blocks) + ", ".join(blocks)
    )
    return (
        f"Added {memory.title} to {place}: {total:,} parameters to train, {frozen:,} frozen. The adapter "
        f"takes {format_bytes(sum(tensor.nbytes for tensor in saved))} on "
        f"disk.\n{sum(table.numel() for table in tables) / total:.1%} of the new parameters are in "
        f"{len(tables)} {_plural('table', tables)}of {sum(map(len, tables)):,} rows in total."
    )


def _plural(noun: str, things: list[Any]) -> str:
    return f"{noun} " if len(things) == 1 else f"{noun}s "
