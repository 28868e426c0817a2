"""Entry points that vLLM and SGLang call in each of their processes, whichever model they serve.

So they only add hooks that pass other models through. All else waits for an attached checkpoint, whose guard
is lifted last: whatever fails here, the engine cannot go on to load it without its tables.
"""

import logging


def register_with_vllm() -> None:
    try:
        from gramlet._serving.vllm.hooks import install

        install()
    except (AttributeError, ImportError):  # vLLM would stop, even for a model that has no pack
        logging.getLogger("vllm").exception("gramlet cannot hook into this vLLM, which will load no pack")


def register_with_sglang() -> None:
    from gramlet._serving.sglang.hooks import install

    install()  # SGLang logs an exception and carries on
