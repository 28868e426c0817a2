"""vLLM's own configuration, loader and layers on a CPU, with nothing stubbed but what asks for a GPU."""

import dataclasses
import functools
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from engine_tests import toys
from engine_tests.ranks import RANK, RANKS, RENDEZVOUS

FLAGS = {
    "tensor_parallel_size": RANKS,
    "enforce_eager": True,
    "language_model_only": True,
    "tokenizer_mode": "hf",
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "model_loader_extra_config": {"enable_weights_track": False},  # the toys store their memory layers alone
}


def configure(folder, on_host=False, gramlet=None, **flags):
    defaults = {"engram_config": {"cpu_offload": on_host}, "additional_config": {}}
    if gramlet is not None:
        defaults["additional_config"]["gramlet"] = gramlet
    return EngineArgs(model=str(folder), **(FLAGS | defaults | flags)).create_engine_config()


@functools.cache
def _join_ranks():
    init_distributed_environment(RANKS, RANK, RENDEZVOUS, RANK, "gloo")
    initialize_model_parallel(RANKS, 1)


def _keep_unpacked(layer, remove_weight):
    layer.cpu_linear = _linear_in_fp32


@contextmanager
def pretend_gpu():
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    with ExitStack() as stubs:
        for owner, name, result in (
            (torch.accelerator, "current_device_index", 0),
            (torch.accelerator, "empty_cache", None),
            (torch.cuda, "get_device_properties", SimpleNamespace(multi_processor_count=1)),
            (torch.cuda, "Stream", mock.Mock()),
            (torch.cuda, "Event", mock.Mock()),
            (type(current_platform), "get_device_capability", DeviceCapability(8, 0)),
        ):
            stubs.enter_context(mock.patch.object(owner, name, return_value=result))
        stubs.enter_context(mock.patch.object(torch.nn.functional, "linear", _linear_in_fp32))
        # Which compiled code vLLM would pack a weight with depends on the CPU.
        stubs.enter_context(
            mock.patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", _keep_unpacked)
        )
        # The experts never run, and packing their weights takes compiled code.
        stubs.enter_context(mock.patch.object(UnquantizedFusedMoEMethod, "process_weights_after_loading"))
        yield


@contextmanager
def fp8_on_a_cpu():
    """DeepSeek's FP8 projection gets vLLM's emulating kernel. Layers outside the memory stay unquantised."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

    def in_memory_layers(stock):
        def choose(config, layer, prefix):
            if ".engram." in prefix or ".ple." in prefix:
                return stock(config, layer, prefix)
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

        return choose

    kernels = {current_platform._enum: [linear.EmulationMxfp8LinearKernel]}
    with ExitStack() as stubs:
        stubs.enter_context(mock.patch.dict(linear._POSSIBLE_MXFP8_KERNELS, kernels))
        # Off a GPU, vLLM would take the older model's quantisation.
        stubs.enter_context(mock.patch("vllm.models.deepseek_v4.DeepseekV4FP8Config", DeepseekV4FP8Config))
        for config in (DeepseekV4FP8Config, Fp8Config):
            stubs.enter_context(
                mock.patch.object(config, "get_quant_method", in_memory_layers(config.get_quant_method))
            )
        yield


def load(config, model_config=None):
    from vllm.model_executor.model_loader import get_model

    with set_current_vllm_config(config), pretend_gpu():
        _join_ranks()
        return get_model(vllm_config=config, model_config=model_config)


def _qwens_kernels_in_fp16():
    """They compute in their inputs' type, and Triton's interpreter cannot in BF16."""
    from vllm.models.qwen4_exp.nvidia import ple_layer

    def half(value):
        return value.half() if getattr(value, "dtype", None) == torch.bfloat16 else value

    def gate(*arguments, stock=ple_layer.ple_gate):
        return [result.bfloat16() for result in stock(*map(half, arguments))]

    def convolve(stock=ple_layer.ple_conv, **options):
        converted = {name: half(value) for name, value in options.items()}
        stock(**converted)
        options["residual"].copy_(converted["residual"])

    return mock.patch.multiple(ple_layer, ple_gate=gate, ple_conv=convolve)


def _linear_in_fp32(inputs, weight, bias=None, stock=torch.nn.functional.linear):
    """Most CPUs take ten times as long in BF16."""
    return stock(inputs.float(), weight.float(), bias).to(inputs.dtype)


class Served:
    """A loaded model, whose memory layers can be run on one sequence."""

    def __init__(self, toy, config):
        self.toy, self.config, self.model = toy, config, load(config)
        name = {"deepseek": "engram", "qwen": "ple"}[toy.family]
        modules = dict(self.model.named_modules())
        (self._decoder,) = {
            modules[path.split(".layers.")[0]] for path in modules if path.endswith(f".{name}")
        }
        self.layers = {number: getattr(self._decoder.layers[number], name) for number in toy.prefixes}

    def table(self, number):
        return self.model.served_pack.attachment.placed[number]

    @torch.inference_mode()
    def run(self, number, tokens, hidden=None):
        """What the layer returns, [tokens, streams, hidden], and the rows that its value came from."""
        layer, projected = self.layers[number], []
        hidden = toys.hidden_states(tokens) if hidden is None else hidden
        is_deepseek = self.toy.family == "deepseek"
        projection = layer.wkv if is_deepseek else layer.kv_proj
        with (
            set_current_vllm_config(self.config),
            projection.register_forward_pre_hook(lambda _, inputs: projected.append(inputs[0].clone())),
        ):
            output = (self._run_engram if is_deepseek else self._run_ple)(layer, tokens, hidden)
        return output.view_as(hidden), projected[-1].unflatten(1, (24 if is_deepseek else 16, -1))

    def _run_engram(self, layer, tokens, hidden):
        images, no_past = tokens == toys.IMAGE, torch.full((1, 3), -1)
        bounds = torch.tensor([0, len(tokens)])
        hashes = self._decoder.engram_hash(
            tokens, torch.arange(len(tokens)), bounds, images, no_past, no_past > 0
        )
        layer.prepare_embeddings(hashes[:, layer.layer_hash_index])
        return layer(hidden, hashes[:, layer.layer_hash_index], ~images)

    def _run_ple(self, layer, tokens, hidden):
        from vllm.v1.attention.backends.short_conv_attn import PleShortConvAttentionMetadata as Metadata

        bounds = torch.tensor([0, len(tokens)], dtype=torch.int32)
        one_prefill = {field.name: None for field in dataclasses.fields(Metadata)} | {
            "num_prefills": 1,
            "num_prefill_tokens": len(tokens),
            "num_actual_tokens": len(tokens),
            "num_decodes": 0,
            "num_decode_tokens": 0,
            "query_start_loc_p": bounds,
            "has_initial_states_p": torch.tensor([False]),
            "state_indices_tensor": torch.tensor([1], dtype=torch.int32),
        }
        layer.kv_cache = (torch.zeros(2, *layer.get_state_shape()[0], dtype=hidden.dtype),)
        with (
            set_forward_context({layer.prefix: Metadata(**one_prefill)}, self.config),
            _qwens_kernels_in_fp16(),
        ):
            layer.start_prefetch(tokens, bounds, past := torch.full((1, 2), toys.END))
            return layer(hidden.flatten(1), tokens, bounds, past)
