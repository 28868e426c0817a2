"""State dicts of `gramlet.nn`, with their tables and on a pack. They pin what each default setting means."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gramlet

FROZEN = Path(__file__).parents[1] / "frozen" / "nn-v1"


def memory_and_site(kind, **options):
    options |= {"vocab_size": 17, "blocks": 2, "hidden_size": 8}
    if kind == "engram":
        return gramlet.nn.Engram(gramlet.EngramConfig(rows_per_head=5, row_width=8), **options), "h"
    config = gramlet.XGramConfig(vip_tokens=1, aliases=1, buckets=2)
    return gramlet.nn.XGram(config, torch.arange(17, 0, -1), **options), "v"


@pytest.mark.parametrize("name", ["engram", "engram-pack", "xgram", "xgram-pack"])
def test_a_saved_state_still_runs(name):
    kind, _, has_pack = name.partition("-")
    memory, site = memory_and_site(kind, pack=FROZEN / name if has_pack else None)
    memory.load_state_dict(load_file(FROZEN / f"{name}.safetensors"))
    expected = load_file(FROZEN / "outputs.safetensors")
    signal = memory.eval()(expected["tokens"])
    found = torch.stack([signal.add(block, site, expected["hidden"]) for block in range(2)])
    torch.testing.assert_close(found, expected[name], atol=1e-4, rtol=0)
