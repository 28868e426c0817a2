"""The manual's task pages. Those that need llama.cpp are in engine_tests/llama/test_llama_manual.py."""

import shutil

import pytest
from huggingface_hub import hf_hub_download
from pages import check_page, is_printed
from worlds import write_words


def require_on_the_hub(model):
    try:
        hf_hub_download(model, "config.json")
    except OSError as error:
        pytest.skip(f"the Hub does not serve {model}: {error}")


def test_a_ruined_model_would_not_pass():
    shown = "small 49,152 KL 0.05"
    assert is_printed(shown, "a small  49,152\nKL 0.06 b")
    for printed in ("small 49,152 KL 1.26", "large 49,152 KL 0.05", "small 49,151 KL 0.05"):
        assert not is_printed(shown, printed)


@pytest.mark.page
def test_shrinking_a_small_model(tmp_path, monkeypatch):
    require_on_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for page in ("README.md", "docs/how-to/embeddings.md"):  # in one folder, so that the model is fitted once
        assert "The server says: 'The capital of France is Paris" in check_page(page, tmp_path)


@pytest.mark.page
def test_teaching_a_pretrained_model(tmp_path):
    require_on_the_hub("distilbert/distilgpt2")
    printed = check_page("docs/how-to/adapters.md", tmp_path)
    assert printed.count("[' Kenya', ' Peru', ' Estonia', ' Nepal', ' Finland']") == 2  # also on the pack


@pytest.mark.page
def test_adding_memory_to_your_own_model(tmp_path):
    check_page("docs/how-to/own-model.md", tmp_path)


@pytest.fixture
def with_qwen(world, tmp_path):
    shutil.copytree(world("qwen_exp").model, tmp_path / "MODEL")
    write_words(tmp_path / "sample.txt", 0)
    return tmp_path


@pytest.mark.page
def test_using_gaterq(tmp_path):
    assert "The server says" in check_page("docs/how-to/gaterq.md", tmp_path, margin=1.15)


@pytest.mark.page
def test_serving_on_gpus(with_qwen, device):
    check_page("docs/how-to/engines.md", with_qwen)
    assert list(with_qwen.glob("attached/pack/*.deeper-*"))
