"""SGLang's own configuration, loader and layers on a CPU, with nothing stubbed but what asks for a GPU."""

import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_context, publish
from sglang.srt.server_args import ServerArgs

from engine_tests.ranks import RANK, RANKS, RENDEZVOUS


@functools.cache
def start():
    load_plugins()
    publish(
        ServerArgs(model_path="dummy", tp_size=RANKS, device="cpu"),
        role="test",
        ranks=SpawnRanks(world_rank=RANK),
    )
    parallel_state.init_distributed_environment(RANKS, RANK, RENDEZVOUS, RANK, "gloo")
    stock = parallel_state.init_model_parallel_group

    def without_nccl(*arguments, **options):
        return stock(*arguments, **options | {"use_pynccl": False, "use_custom_allreduce": False})

    with mock.patch.object(parallel_state, "init_model_parallel_group", without_nccl):
        parallel_state.initialize_model_parallel(backend="gloo")


@contextmanager
def pretend_gpu():
    with ExitStack() as stubs:
        stubs.enter_context(mock.patch("sglang.srt.layers.rotary_embedding.base._is_cpu", True))
        stubs.enter_context(mock.patch("sglang.srt.models.deepseek_v4.get_rope_wrapper"))
        stubs.enter_context(
            mock.patch("sglang.srt.models.deepseek_v4.DeepseekV4ForCausalLM._prewarm_mhc_kernels")
        )
        yield


@contextmanager
def flags(**values):
    """As if they had been on the command line, and were resolved."""
    start()
    context = get_context()
    defaults = {name: getattr(ServerArgs(model_path="dummy"), name) for name in values}
    context.override("test", **values)
    try:
        yield
    finally:
        context.override("test", **defaults)


def load(folder, load_format="auto", qwen_on_host=False, **options):
    start()
    from sglang.srt.model_loader.loader import get_model_loader

    get_context().override("test", model_path=str(folder), tokenizer_path=str(folder))
    config = ModelConfig(str(folder), **options)
    if qwen_on_host:  # where the model runner puts --ple-offload-embedding
        config.hf_text_config.ple_offload_embedding = True
    with pretend_gpu():
        loader = get_model_loader(LoadConfig(load_format=load_format), config)
        return loader.load_model(model_config=config, device_config=DeviceConfig("cpu"))


def embedding(toy, model, number):
    layer = model.model.layers[number]
    return layer.engram.embed if toy.family == "deepseek" else layer.ple.ple_embedding.ngram_embedding


@torch.inference_mode()
def rows(toy, model, number, ids):
    """By the call that the layer's forward makes."""
    layer = model.model.layers[number]
    if toy.family == "deepseek":
        return layer.engram.embed_rows(ids, None, False)
    return layer.ple.ple_embedding._embed_ngram_ids(ids, None, len(ids))
