"""Find the weight files in a local model's folder that are not part of the model. They may be private."""

import json
import re

from gramlet._attach.attached import attached_tables
from gramlet._sources.tensors import Checkpoint

USUAL_FILE = re.compile(r"model(.*-\d+-of-\d+)?\.safetensors")
# Parts of a model that conversions keep in files of their own.
OPTIONAL_PARTS = ("mtp", "ngram", "lm_head", "visual", "vision_tower", "vision_model", "audio_tower")


def foreign_files(checkpoint: Checkpoint) -> set[str]:
    """The files that transformers ignores, that the config does not name, and that extend no module."""
    if checkpoint.store.revision or checkpoint.gguf or attached_tables(checkpoint):
        return set()
    files = set(checkpoint.names.values())
    if checkpoint.has_index:
        main = files - checkpoint.side_files
    else:
        main = set(filter(USUAL_FILE.fullmatch, files)) or files
    if main == files:
        return set()
    modules = {name.partition(".")[0] for name, file in checkpoint.names.items() if file in main}
    prefixes = tuple(f"{module}." for module in (*modules, *OPTIONAL_PARTS))
    config = json.dumps(checkpoint.config)
    related = {file for name, file in checkpoint.names.items() if name.startswith(prefixes)}
    return {
        file
        for file in files - main - related
        if not (file.removesuffix(".safetensors") in OPTIONAL_PARTS or json.dumps(file) in config)
    }
