"""On a transformers model, every way of feeding a sequence agrees with one plain pass over it alone."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import xor

import pytest
import torch
import transformers
import xgram_oracle
from tiny_adapters import CONFIG, ENGRAM, MEMORIES, base_model, tokens, with_memory, with_new_memory

import gramlet
from gramlet._adapters.layouts import LAYOUTS
from gramlet._adapters.memories import adapter_of
from gramlet._decoder.pretrained import CACHE


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=["llama xgram", "gpt2 xgram", "llama engram"])
def model(request):
    kind, memory = request.param.split()
    return with_memory(base_model(kind), MEMORIES[memory])


def assert_same(logits, expected):
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("config", MEMORIES.values(), ids=MEMORIES)
@pytest.mark.parametrize("kind", LAYOUTS)
def test_every_architecture_starts_unchanged_and_decodes_with_a_cache(kind, config):
    model, ids = base_model(kind), tokens(2, 12)
    before = model(ids).logits
    assert torch.equal(with_new_memory(model, config)(ids).logits, before)

    model = with_memory(base_model(kind), config)
    whole, cache = model(ids).logits, transformers.DynamicCache(config=model.config)
    assert not torch.allclose(whole, before, atol=0.01)
    assert_same(
        torch.cat([model(part, **{CACHE: cache}).logits for part in ids.split([5, 1, 1, 5], 1)], 1), whole
    )


@pytest.mark.parametrize("site", "hqkvo")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_each_site_is_where_the_formulas_put_it(kind, site):
    model, stock = (
        with_memory(base_model(kind), dataclasses.replace(CONFIG, views={site: [3]}, layers=[1])),
        base_model(kind),
    )
    ids = tokens(1, 9)
    added = xgram_oracle.signal(model.xgram, 1, site, ids[0].tolist()).float()
    block = stock.model.layers[1] if kind == "llama" else stock.transformer.h[1]
    if site == "h":
        block.register_forward_pre_hook(lambda _, given: (given[0] + added, *given[1:]))
    else:
        if kind == "llama":
            projection = block.self_attn.get_submodule(f"{site}_proj")
            added = added.unflatten(1, (2, -1))[:, [0, 0, 1, 1]].flatten(1) if site == "q" else added
        else:
            projection = block.attn.c_proj if site == "o" else block.attn.c_attn
            margins = {"q": (0, 64), "k": (32, 32), "v": (64, 0), "o": (0, 0)}[site]
            added = torch.nn.functional.pad(added, margins)
        projection.register_forward_hook(lambda *call: call[2] + added)
    assert_same(model(ids).logits, stock(ids).logits)


def test_engram_is_where_the_formulas_put_it():
    model, stock = with_memory(base_model(), dataclasses.replace(ENGRAM, layers=[1])), base_model()
    layer, ids = model.engram.layers["1"]["engram"], [5, 2, 9, 63, 7, 7]
    classes = [1, 1, 1, *(2 if token == 63 else token for token in ids)]  # "W2" is "w2"; the end token pads
    multipliers, sizes = layer.hash.multipliers.tolist(), [101, 103, 107, 109, 113, 127]

    def add(block, given):
        hidden = given[0].clone()
        for place, state in enumerate(hidden[0]):
            rows = []
            for head, size in enumerate(sizes):
                products = (classes[place + 3 - age] * multipliers[age] for age in range(2 + head // 2))
                rows.append(layer.embed.weight[sum(sizes[:head]) + reduce(xor, products) % size])
            key, value = (layer.wkv.weight @ torch.cat(rows)).split(32)
            weighted = (key * layer.k_weight * state * layer.q_weight).sum()
            score = weighted / (key.norm() * state.norm()) * 32**0.5
            state += torch.sigmoid(score.sign() * score.abs().sqrt()) * value
        return hidden, *given[1:]

    stock.model.layers[1].register_forward_pre_hook(add)
    assert_same(model(torch.tensor([ids])).logits, stock(torch.tensor([ids])).logits)


def test_a_disabled_memory_leaves_the_base_model_and_shares_no_cache_with_it(model):
    ids, stock = tokens(2, 6), base_model(model.config.model_type)
    before = model(ids, use_cache=True)
    with model.disable_memory():
        without = model(ids, use_cache=True)
        assert torch.equal(without.logits, stock(ids).logits)
        assert torch.equal(model.generate(ids, max_new_tokens=4), stock.generate(ids, max_new_tokens=4))
        with pytest.raises(gramlet.GramletError, match="which is now disabled"):
            model(ids, **{CACHE: before[CACHE]})
        before[CACHE].crop(-6)
        model(ids, **{CACHE: before[CACHE]})
    assert torch.equal(model(ids).logits, before.logits)
    for cache in (without[CACHE], before[CACHE]):
        with pytest.raises(gramlet.GramletError, match="filled without the memory"):
            model(ids, **{CACHE: cache})


def test_a_cache_that_the_model_made_can_be_copied_cropped_and_regrouped(model):
    past, new = tokens(3, 9), tokens(4, 3, seed=1)
    original = model(past, use_cache=True)[CACHE]
    cache = pickle.loads(pickle.dumps(copy.deepcopy(original)))
    model(tokens(3, 2, seed=2), **{CACHE: cache})
    cache.crop(-3)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 0, 2, 3]))
    cache.reorder_cache(torch.tensor([1, 0, 0, 3]))
    assert_same(
        model(new, **{CACHE: cache}).logits, model(torch.cat([past[[0, 2, 2, 1], :8], new], 1)).logits[:, 8:]
    )
    assert_same(
        model(new[:3], **{CACHE: original}).logits, model(torch.cat([past, new[:3]], 1)).logits[:, 9:]
    )


def test_packed_sequences_do_not_see_each_other(model):
    sequences = [tokens(length, seed=length) for length in (1, 6, 2, 9)]
    positions = torch.cat([torch.arange(len(sequence)) for sequence in sequences])
    packed = model(torch.cat(sequences)[None], position_ids=positions[None], use_cache=False).logits
    assert_same(packed, torch.cat([model(sequence[None]).logits for sequence in sequences], dim=1))


def test_padding_anywhere_is_invisible(model):
    ids, real = tokens(3, 12), torch.ones(3, 12, dtype=torch.long)
    real[0, :5] = real[1, 8:] = real[2, 3:6] = 0
    logits = model(ids, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp_min(0)).logits
    for own, row, kept in zip(logits, ids, real.bool(), strict=True):
        assert_same(own[kept], model(row[kept][None]).logits[0])


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 2}])
def test_generating_from_a_padded_batch_is_generating_alone_without_a_cache(model, options):
    ids, real = tokens(2, 7), torch.tensor([[1] * 7, [0, 0, 0, 1, 1, 1, 1]])
    lengths = {"max_new_tokens": 8, "min_new_tokens": 8}
    together = model.generate(ids, attention_mask=real, **lengths, **options)
    for found, row, kept in zip(together, ids, real.bool(), strict=True):
        alone = model.generate(
            row[kept][None], use_cache=False, num_beams=options.get("num_beams", 1), **lengths
        )
        assert found[-8:].tolist() == alone[0, -8:].tolist()


def test_rejected_drafts_leave_no_trace(model):
    prompt, drafter = tokens(1, 5), base_model(model.config.model_type)
    drafted = model.generate(prompt, assistant_model=drafter, max_new_tokens=12)
    assert torch.equal(drafted, model.generate(prompt, use_cache=False, max_new_tokens=12))


def test_threads_and_copies_keep_their_passes_apart(model):
    batches = [tokens(2, 8, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for ids, output in zip(batches, pool.map(model, batches), strict=True):
            assert_same(output.logits, model(ids).logits)
    twin = copy.deepcopy(model)
    for weight in adapter_of(twin).parameters():
        weight.zero_()
    assert torch.equal(twin(batches[0]).logits, base_model(model.config.model_type)(batches[0]).logits)


def test_what_would_run_on_wrong_rows_is_refused(model):
    ids, stock = tokens(1, 4), base_model(model.config.model_type)
    with pytest.raises(gramlet.GramletError, match="filled without the memory"):
        model(ids, **{CACHE: stock(ids, use_cache=True)[CACHE]})
    with pytest.raises(gramlet.GramletError, match="without continuous batching"):
        model(ids, **{CACHE: object()})  # a paged cache is no transformers.Cache either
    with pytest.raises(gramlet.GramletError, match="needs input_ids"):
        model(inputs_embeds=torch.zeros(1, 4, 32))
    with pytest.raises(gramlet.GramletError, match="prepared mask"):
        model(ids, attention_mask=torch.ones(1, 1, 4, 4, dtype=torch.bool))


def test_a_replaced_projection_is_noticed():
    model = with_memory(base_model())
    model.model.layers[1].self_attn.v_proj = torch.nn.Linear(32, 32)
    with pytest.raises(gramlet.GramletError, match="did not call the projection of site v"):
        model(tokens(1, 4))
