"""A pretrained model as it is, with an X-GRAM adapter, and with LoRA, all trained by transformers' Trainer.

    python -m benchmarks.adapters MODEL TRAIN.txt HELD_OUT.txt

Each method picks its learning rate from as many short trials, scored on the end of the training text.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import gramlet
from benchmarks import RESULTS
from gramlet._evaluation.statistics import ratio
from gramlet._files import write_json

CONTEXT, BATCH = 128, 2
TRIAL_SHARE, TRIAL_WINDOWS = 0.25, 12
RATES = {"xgram": (1e-3, 3e-3, 1e-2), "lora": (3e-4, 1e-3, 3e-3)}
LORA_RANK = 16


def windows(tokens: list[int], count: int) -> list[list[int]]:
    """Spread evenly over the text."""
    starts = range(0, len(tokens) - CONTEXT, CONTEXT)
    if len(starts) < count:
        raise SystemExit(f"the text has {len(tokens):,} tokens, and {count * CONTEXT:,} are asked for")
    return [tokens[start : start + CONTEXT] for start in starts[:: len(starts) // count][:count]]


@torch.no_grad()
def losses(model: Any, held_out: list[list[int]]) -> np.ndarray:
    """Of each window, in nats per token."""
    return np.array([model.eval()(ids, labels=ids).loss.item() for ids in torch.tensor(held_out).split(1)])


def trained(name: str, method: str, rate: float, data: list[list[int]], counts: Counter, folder: str) -> Any:
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if method == "xgram":
        model = gramlet.add_memory(model, gramlet.XGramConfig(preset="1x"), counts)
    else:
        lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    options = TrainingArguments(
        folder,
        learning_rate=rate,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    Trainer(model, options, train_dataset=[{"input_ids": ids, "labels": ids} for ids in data]).train()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--windows", type=int, default=48, help="of held-out text")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()

    name, tokenizer = arguments.model, AutoTokenizer.from_pretrained(arguments.model)
    own, other = (
        tokenizer(path.read_text(encoding="utf-8"), verbose=False)["input_ids"]
        for path in (arguments.train, arguments.held_out)
    )
    cut = len(own) * 9 // 10
    data, counts = windows(own[:cut], arguments.steps * BATCH), Counter(own[:cut])
    validation, held_out = windows(own[cut:], TRIAL_WINDOWS), windows(other, arguments.windows)
    before = losses(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), held_out)

    def figures(model: Any) -> dict[str, Any]:
        after = losses(model, held_out)
        return {"loss": float(after.mean()), "against_base": ratio(after - before)}

    results = {"model": name, "tokens": len(data) * CONTEXT, "held_out_tokens": len(held_out) * CONTEXT}
    results["base"] = {"loss": float(before.mean())}
    with tempfile.TemporaryDirectory() as folder:
        for method, rates in RATES.items():
            short = data[:: round(1 / TRIAL_SHARE)]
            trials = {
                r: losses(trained(name, method, r, short, counts, folder), validation).mean() for r in rates
            }
            rate = min(trials, key=trials.__getitem__)
            model = trained(name, method, rate, data, counts, folder)
            size = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            results[method] = {"trials": trials, "rate": rate, "parameters": size, **figures(model)}
            if method == "xgram":
                model.save_pretrained(adapter := Path(folder, "adapter"))
                pack = gramlet.compress(adapter, Path(folder, "pack"), bits=2, effort="fast")
                model = gramlet.load_model(adapter, pack.path, "disk", dtype="float32")
                prompt = tokenizer("The city lies", return_tensors="pt")
                sample = tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0])
                results["xgram at 2 bits"] = figures(model) | {"sample": sample}
            print(json.dumps(results), flush=True)
    write_json(results, arguments.results / f"adapter-{Path(name).name.lower()}.json")


if __name__ == "__main__":
    main()
