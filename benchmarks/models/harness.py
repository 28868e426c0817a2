"""lm-evaluation-harness scores SmolLM2 as it is, and attached to a 4-bit pack of its embedding.

    pip install lm-eval accelerate
    python -m benchmarks.models.harness WIKITEXT2_RAW_TEST.txt

The two tasks are built from the text, so no data set is downloaded. With the harness's own tasks, name
them in `tasks` instead.
"""

import argparse
import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import datasets
import lm_eval
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import gramlet
from benchmarks import RESULTS
from gramlet._files import write_json

MODEL, TENSOR = "HuggingFaceTB/SmolLM2-135M", "model.embed_tokens.weight"
WORDS = 40  # taken from the start of each paragraph


def local_tasks(text: str, count: int) -> list[dict[str, object]]:
    """One task that the harness scores by likelihood, and one that it scores by `generate`."""
    paragraphs = [line.split()[:WORDS] for line in text.splitlines() if len(line.split()) > WORDS]
    rows = [
        {"text": " ".join(words), "start": " ".join(words[:-1]), "last": words[-1]}
        for words in paragraphs[:: max(1, len(paragraphs) // count)][:count]
    ]
    shared = {
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
    }
    perplexity = {
        "task": "paragraphs",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    next_word = {
        "task": "next_word",
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": "last",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        "filter_list": [
            {
                "name": "word",
                "filter": [{"function": "regex", "regex_pattern": r"\S+"}, {"function": "take_first"}],
            }
        ],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    return [shared | perplexity, shared | next_word]


def score(checkpoint: str | Path, tasks: list[dict[str, object]]) -> dict[str, float]:
    model = gramlet.load_model(checkpoint, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    harness = HFLM(model, tokenizer=tokenizer, batch_size=8)
    scores = lm_eval.simple_evaluate(harness, tasks=tasks, task_manager=TaskManager(include_defaults=False))
    return {
        "bits_per_byte": round(scores["results"]["paragraphs"]["bits_per_byte,none"], 4),
        "next_word_exact_match": round(scores["results"]["next_word"]["exact_match,word"], 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--paragraphs", type=int, default=24)
    parser.add_argument("--results", type=Path, default=RESULTS / "harness.json")
    arguments = parser.parse_args()

    text = arguments.text.read_text(encoding="utf-8")
    results = {"lm_eval": version("lm_eval"), "model": MODEL, "paragraphs": arguments.paragraphs}
    with tempfile.TemporaryDirectory() as scratch:
        pack = gramlet.compress(MODEL, Path(scratch, "pack"), bits=4, tensor=TENSOR, basis=False)
        attached = gramlet.attach(MODEL, pack.path, Path(scratch, "attached"))
        for name, checkpoint in (("original", MODEL), ("attached", attached)):
            results[name] = score(checkpoint, local_tasks(text, arguments.paragraphs))
    print(json.dumps(results, indent=1))
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    write_json(results, arguments.results)


if __name__ == "__main__":
    main()
