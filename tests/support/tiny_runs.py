"""A training run that takes a second."""

import json
import random

TINY = {
    "hidden_size": 16,
    "layers": 2,
    "attention_heads": 2,
    "context": 32,
    "batch_size": 4,
    "rows_per_head": 200,
    "row_width": 16,
    "vocab_size": 300,
    "learning_rate": 0.01,
}
SENTENCES = ["the quick brown fox jumps", "pack my box with five jugs", "how vexingly daft zebras run"]


def interrupt_at(step):
    def report(progress):
        if (progress.stage, progress.done) == ("training", step):
            raise KeyboardInterrupt

    return report


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def write_corpus(path, count=90, seed=0):
    path.write_text(
        "".join(json.dumps({"text": t}) + "\n" for t in random.Random(seed).choices(SENTENCES, k=count))
    )
    return path
