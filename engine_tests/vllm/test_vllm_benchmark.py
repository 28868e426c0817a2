"""The end-to-end benchmark, as far as it goes without a GPU."""

import dataclasses

import vllm
from vllm.config import CacheConfig

from benchmarks.serving import vllm_serving
from engine_tests.toys import TOYS
from gramlet._serving.vllm.settings import read_settings


def test_each_variant_is_a_config_that_vllm_and_the_plug_in_accept():
    original, cp, ladder = (str(TOYS["deepseek"].folder(kind)) for kind in ("original", "cp", "ladder"))
    flags = ["--tokenizer-mode", "hf", "--max-model-len", "64", "--language-model-only"]
    given, passed_on = vllm_serving.parse_arguments(
        [original, "--cp", cp, "--ladder", ladder, "--text", "t", *flags]
    )
    assert passed_on == flags
    found = []
    for variant in vllm_serving.variants(given).values():
        config = vllm_serving.engine_arguments(variant, flags).create_engine_config()
        is_gated = variant.model != original and read_settings(config, variant.model).is_gated
        found.append((config.model_config.model, config.engram_config.cpu_offload, is_gated))
    assert found == [
        (original, False, False),
        (original, True, False),
        (cp, False, False),
        (cp, True, False),
        (ladder, False, True),
    ]


def test_what_it_reads_of_a_running_engine_exists():
    assert "kv_cache_size_tokens" in {field.name for field in dataclasses.fields(CacheConfig)}
    assert "token_ids" in {field.name for field in dataclasses.fields(vllm.CompletionOutput)}
    assert not vllm.SamplingParams(temperature=0, max_tokens=1, ignore_eos=True, detokenize=False).detokenize
