"""`evaluate` compares one model with any number of packs and baselines."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gramlet._errors import GramletError
from gramlet._evaluation.limit import LimitError, apply_limit, check_limit
from gramlet._evaluation.outputs import check_outputs, write_report
from gramlet._evaluation.verdict import costs
from gramlet._pack.pack import Pack, describe_cost, open_pack
from gramlet._sources.models import require_config
from gramlet._sources.steps import latest_step
from gramlet._sources.tensors import Checkpoint
from gramlet._text.facts import read_facts
from gramlet._text.texts import Text, TextSource, open_texts
from gramlet._util.arguments import Location, as_list, path_of, refuse_unused, require_extra, require_packages
from gramlet._util.progress import Progress

REPORT_VERSION = 2
DEFAULT_TOKENS = 32_768


def evaluate(
    checkpoint: Location,
    pack: Location | Sequence[Location] | None = None,
    *,
    text: TextSource | None = None,
    text_field: str | None = None,
    facts: Location | None = None,
    against: Location | None = None,
    bits: Sequence[float] | None = None,
    baselines: Sequence[str] | None = None,
    bits_read: Sequence[float] | None = None,
    policies: Sequence[str] | None = None,
    recompute_gate: bool = True,
    prompt: str | None = None,
    max_tokens: int = DEFAULT_TOKENS,
    context: int | None = None,
    max_kl: float | None = None,
    json_file: Location | None = None,
    report: Location | None = None,
    dtype: Any = None,
    device_map: Any = None,
    revision: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Compare a model's outputs on each pack and baseline with its outputs on the original tables.

    Returns the results as a dictionary that can be saved as JSON.

    Args:
        checkpoint: A transformers model or a GGUF file. A GGUF is run by `llama-perplexity`, on text only.
        pack: The pack, or a list of packs, to evaluate.
        text: The text to evaluate on, in any form that `train` accepts. It gives the KL, top-1 agreement and
            perplexity, or the cosine similarity for an encoder.
        text_field: The column or key that holds the text.
        facts: A TSV, CSV, JSON or parquet file with PopQA's columns. It gives recall by popularity.
        against: A second model with the same tokenizer. The loss and recall of the two models are then
            compared, and no pack is evaluated.
        bits: For a GGUF, the bits per value to try without making a pack. Only the rows that the text reads
            are quantized. If no pack is given, the default is 2.
        baselines: The baselines: ggml types such as "Q8_0", or "zeroed" for a table of zeros. The default is
            "Q4_0".
        bits_read: The budgets at which to evaluate each ladder. If you give budgets or policies, each level
            is evaluated too. Otherwise, a ladder is evaluated only with all of its levels.
        policies: The policies to evaluate each budget with. The default is "damage".
        prompt: The prompt template for facts. It must contain {question}.
        max_tokens: The maximum number of tokens of text to read.
        context: The number of tokens per window of text.
        max_kl: A limit on the mean KL of each pack. If a pack exceeds it, the files are written and then a
            `GramletError` is raised, whose `results` attribute holds the results.
        json_file: The JSON file to write the results to.
        report: The file to write a self-contained HTML report to.
        progress: A function that is called with the number of tokens done and the total.

    The other arguments are the same as in `load_model`.
    """
    require_packages("a report", *["matplotlib"] if report else [])
    texts, fact_files = open_texts(text, text_field), list(map(path_of, as_list(facts)))
    known = [fact for path in fact_files for fact in read_facts(path)]
    if not texts and not known:
        raise GramletError("there is nothing to measure on: give text, facts or both")
    outputs = [path_of(output) for output in (json_file, report) if output is not None]
    check_outputs(outputs, [*(file for own in texts for file in own.files), *fact_files])
    refuse_unused("without facts", prompt=prompt is not None and not known)
    refuse_unused("without text", max_tokens=max_tokens != DEFAULT_TOKENS and not texts)
    if against is not None:
        if any((pack, bits, max_kl is not None, baselines, bits_read, policies, report)):
            raise GramletError(
                "against compares two models, so it takes no pack, baseline, budget or report. To compare "
                "a model that reads a pack, attach the pack first"
            )
        require_extra()
        from gramlet._evaluation.against import compare_models

        options = {"dtype": dtype, "device_map": device_map, "revision": revision, "progress": progress}
        compared = compare_models(checkpoint, against, texts, known, prompt, max_tokens, context, **options)
        if json_file:
            write_report(compared, Path(json_file))
        return compared
    source = Checkpoint(latest_step(checkpoint), revision)
    if max_kl is not None:
        check_limit(max_kl, bool(as_list(pack) or source.gguf))
    packs = dict(zip(_short_names(as_list(pack)), map(open_pack, as_list(pack)), strict=True))
    _refuse_fitted_text(list(packs.values()), texts)
    if source.gguf:
        from gramlet._evaluation.gguf import measure_gguf

        budgets = {"bits_read": bits_read, "policies": policies, "recompute_gate": not recompute_gate}
        refuse_unused("on a GGUF", **budgets, facts=known, dtype=dtype, device_map=device_map)
        measured = measure_gguf(source, packs, bits, baselines, texts, max_tokens, context, progress)
    else:
        require_extra()
        from gramlet._evaluation.checkpoints import Questions, measure_checkpoint
        from gramlet._evaluation.study import Sweep

        refuse_unused("except on a GGUF", bits=bits)
        measured = measure_checkpoint(
            require_config(source),
            packs,
            baselines,
            Sweep(bits_read, policies, recompute_gate),
            texts,
            Questions(known, ", ".join(file.name for file in fact_files) or None, prompt),
            max_tokens,
            context,
            max_kl is not None,
            progress,
            dtype=dtype,
            device_map=device_map,
        )
    results = {"version": REPORT_VERSION, "checkpoint": source.store.location, **measured}
    results["limit"] = None if max_kl is None else apply_limit(results, max_kl)
    results["judgements"] = {name: describe_cost(cost) for name, cost in costs(results, max_kl).items()}
    if json_file:
        write_report(results, Path(json_file))
    if report:
        from gramlet._evaluation.report import render_report

        write_report(render_report(results), Path(report))
    if results["limit"] and not results["limit"]["passed"]:
        raise LimitError(results)
    return results


def _refuse_fitted_text(packs: list[Pack], texts: list[Text]) -> None:
    for pack in (pack for pack in packs if pack.manifest.fit.texts):
        for text in texts:
            if set(text.digests()) & set(pack.manifest.fit.texts):
                raise GramletError(
                    f"{pack.path} was fitted on {text}, so the results on that text would be too good: "
                    "evaluate on different text"
                )


def _short_names(locations: list[Location]) -> list[str]:
    names = [Path(location).resolve().name for location in locations]
    return (
        names
        if len(set(names)) == len(names)
        else [f"{n}: {os.fspath(path)}" for n, path in enumerate(locations, 1)]
    )
