"""Sample text to the thresholds that hold a ladder's reads to a budget."""

import os
from collections.abc import Sequence
from typing import Any

from gramlet._convert.attach import open_model
from gramlet._engines import loading
from gramlet._errors import GramletError
from gramlet._jobs.inputs import existing_files, vocabulary_size, window_length
from gramlet._pack.calibration import check_budget, ladder_errors, write_calibration
from gramlet._pack.pack import Location
from gramlet._progress import Odometer, Progress

MIN_TOKENS = 256


def calibrate(
    checkpoint: Location,
    pack: Location | None = None,
    *,
    text: Location | Sequence[Location],
    bits_read: float = 1.5,
    max_tokens: int = 131_072,
    context: int | None = None,
    dtype: Any = None,
    device_map: Any = None,
    revision: str | None = None,
    trust_pack: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Run the model over `text`, and store beside the ladder `pack` how its lookups score.

    Afterwards `load_model` takes any budget. Returns the file's path and the thresholds for `bits_read`.

    Args:
        pack: a local folder; an attached checkpoint needs none.
        text: plain text or JSONL files, like what the model will serve.
        max_tokens, context: how many tokens to read, in windows of what length.
        progress: called with the tokens done and the tokens in all.
    The other arguments are those of `load_model`.
    """
    loading.require_extra()
    from gramlet._engines.sites import require_sites
    from gramlet._evaluation import observation
    from gramlet._evaluation.workloads import Workload, text_items

    paths, source = existing_files(text), open_model(checkpoint, revision)
    if not os.path.isdir(checkpoint if pack is None else pack):  # noqa: PTH112 (an id is not a path)
        raise GramletError(
            f"thresholds are stored beside the pack, and {pack or checkpoint} is no local folder"
        )
    opened = loading.matching_pack(source, pack, trust_pack=trust_pack)
    errors = ladder_errors(opened)
    check_budget(bits_read, len(errors))
    if not os.access(opened.path, os.W_OK):
        raise GramletError(f"thresholds are stored beside the pack, and {opened.path} is not writable")

    tokenizer = loading.load_tokenizer(source)
    items = text_items(paths, tokenizer, window_length(source, context, max_tokens), max_tokens)
    # Half the text counts rows and the other half is scored, as later text will be, against those counts.
    halves = [Workload(items[start::2], vocabulary_size(source)) for start in (0, 1)]
    if min(half.tokens for half in halves) < MIN_TOKENS:
        found = sum(half.tokens for half in halves)
        raise GramletError(f"{found:,} tokens are too few to calibrate on: give several windows of text")

    model = loading.load_with_tables(source, opened, dtype=dtype, device_map=device_map)
    sites, advance = require_sites(model, opened), Odometer(sum(half.tokens for half in halves), progress)
    counted, scored = (observation.observe(model, sites, half, True, advance) for half in halves)
    calibration = observation.summarise(sites, scored, observation.count_rows(counted))
    path = write_calibration(opened, loading.model_fingerprint(source, opened), calibration)
    thresholds = {
        policy: calibration.thresholds(policy, bits_read, errors) for policy in calibration.quantiles
    }
    return {
        "path": str(path),
        "tokens": sum(half.tokens for half in halves),
        "thresholds": {policy: cuts.tolist() for policy, cuts in thresholds.items()},
    }
