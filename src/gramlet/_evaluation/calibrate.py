"""`calibrate` finds the thresholds that keep a ladder's reads within a budget."""

import os
from dataclasses import replace
from typing import Any

from gramlet._attach.backbone import Backbone
from gramlet._attach.matching import matching_pack
from gramlet._errors import GramletError
from gramlet._gaterq.calibration import check_budget, check_policy, ladder_errors, write_calibration
from gramlet._hf import loading
from gramlet._sources.config import integer
from gramlet._sources.models import open_model
from gramlet._text.inputs import window_length
from gramlet._text.texts import TextSource, open_texts
from gramlet._util.arguments import Location, require_extra
from gramlet._util.progress import Progress, ProgressCounter

MIN_TOKENS = 256
TRIED_TOKENS = 4096  # per budget


def calibrate(
    checkpoint: Location,
    pack: Location | None = None,
    *,
    text: TextSource,
    text_field: str | None = None,
    bits_read: float = 1.5,
    policy: str = "damage",
    max_tokens: int = 131_072,
    context: int | None = None,
    dtype: Any = None,
    device_map: Any = None,
    revision: str | None = None,
    trust_pack: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Calibrate a ladder: run the model on `text`, and store the distribution of its lookups' scores.

    The calibration is written into the pack's folder. After that, `load_model` accepts any budget.

    Returns a dictionary. "path" is the file that was written. "budgets" lists the KL, fast memory and disk
    reads of several budgets, and "plain" has the KL and memory of a plain 2-bit pack. "recommended" is the
    smallest budget whose KL is as low as that pack's. "thresholds" has the thresholds for `bits_read`.

    Args:
        pack: The local folder of a ladder. Leave it out for an attached model.
        text: The calibration text, in any form that `train` accepts. It should be similar to the text that
            you will serve.
        text_field: The column or key that holds the text.
        bits_read: The budget for which to return thresholds.
        policy: The policy that you will serve with. Only "frequency" stores which rows the text read. With
            that policy, anyone who has the file can test whether a phrase was in the text.
        max_tokens: The maximum number of tokens of text to read.
        context: The number of tokens per window of text.
        progress: A function that is called with the number of tokens done and the total.

    The other arguments are the same as in `load_model`.
    """
    require_extra()
    from gramlet._evaluation.budgets import BudgetTrial
    from gramlet._gaterq import observation
    from gramlet._gaterq.sites import require_sites
    from gramlet._text.tokenizer import load_tokenizer
    from gramlet._text.workloads import Workload, text_items

    check_policy(policy)
    texts, source = open_texts(text, text_field), open_model(checkpoint, revision)
    if not os.path.isdir(checkpoint if pack is None else pack):  # noqa: PTH112 (an id is not a path)
        raise GramletError(
            f"the calibration is stored in the pack's folder, and {pack or checkpoint} is not a local "
            "folder: download it first"
        )
    opened = matching_pack(source, pack, trust_pack=trust_pack)
    errors = ladder_errors(opened)
    check_budget(bits_read, len(errors))
    if not os.access(opened.path, os.W_OK):
        raise GramletError(
            f"the calibration is stored in the pack's folder, and {opened.path} is not writable"
        )

    tokenizer = load_tokenizer(source)
    length = window_length(source, context, max_tokens)
    items = text_items(texts, tokenizer, length, max_tokens)
    # One half of the text counts rows. The other half is scored against those counts, like later text.
    halves = [Workload(items[start::2], integer(source.config, "vocab_size")) for start in (0, 1)]
    if min(half.tokens for half in halves) < MIN_TOKENS:
        raise GramletError(
            f"{sum(half.tokens for half in halves):,} tokens are too few to calibrate on: give about "
            f"{2 * (MIN_TOKENS + length):,} or more"
        )

    model = loading.load(source, opened, dtype=dtype, device_map=device_map)
    sites, trial = require_sites(model, opened), BudgetTrial(source, opened)
    # The budgets are tried on the half that does not set the thresholds.
    tried = replace(halves[0], items=items[:: 2 * -(-halves[0].tokens // TRIED_TOKENS)])
    advance = ProgressCounter(sum(half.tokens for half in halves) + trial.passes * tried.tokens, progress)
    counted, scored = (observation.observe(model, sites, half, advance) for half in halves)
    calibration = observation.summarize(sites, scored, observation.count_rows(counted))
    calibration = calibration if policy == "frequency" else calibration.without_counts()
    path = write_calibration(opened, Backbone(source, opened).fingerprint(), calibration)
    thresholds = {
        policy: calibration.thresholds(policy, bits_read, errors) for policy in calibration.quantiles
    }
    return {
        "path": str(path),
        "tokens": sum(half.tokens for half in halves),
        "thresholds": {policy: cuts.tolist() for policy, cuts in thresholds.items()},
        **trial.run(model, sites, calibration, policy, tried, advance),
    }
