"""X-GRAM on a pretrained transformers model. Imports torch when called."""

from typing import Any

from gramlet._arguments import require_extra
from gramlet._families.xgram.config import XGramConfig, parse_config


def add_memory(model: Any, config: XGramConfig, token_counts: Any, *, tokenizer: Any = None) -> Any:
    """Give a causal language model of transformers an X-GRAM memory, freeze the rest, and return it.

    Until it is trained, the logits stay exactly as they were. From now on `save_pretrained` writes the
    memory alone, as an adapter that `load_model` and `compress` take.

    Args:
        token_counts: how often each token occurs in the training text: an array with an entry for each id,
            or a mapping from ids or from tokens. `Counter(tokenizer.tokenize(text))` is such a mapping.
        tokenizer: the model's, to look tokens up in; by default, the one that lies beside its weights.
    """
    require_extra()
    from gramlet._adapters import counts, hooks, layouts, storage

    memory = hooks.new_memory(model, parse_config(config), layouts.shape_of(model))
    memory.route_by(counts.by_id(token_counts, model, tokenizer))
    return storage.install(model, memory)
