"""Evaluates a checkpoint in transformers, on each variant of its tables."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gramlet._attach.attached import attached_tables
from gramlet._attach.backbone import Backbone
from gramlet._attach.matching import check_match
from gramlet._errors import GramletError
from gramlet._evaluation.baselines import check_baselines
from gramlet._evaluation.study import Candidate, Study, Sweep
from gramlet._evaluation.tables import original_table
from gramlet._families.discovery import family_tables, find_tables
from gramlet._gaterq import calibration
from gramlet._gaterq.sites import find_sites
from gramlet._hf import loading
from gramlet._pack.cost import USUAL_TYPE
from gramlet._pack.pack import Pack
from gramlet._scoring.tasks import Encoding, NextToken, task_of
from gramlet._sources.config import integer
from gramlet._sources.matrix import Matrix
from gramlet._sources.models import needs_base, open_base
from gramlet._sources.tensors import Checkpoint
from gramlet._text.facts import Fact
from gramlet._text.inputs import window_length
from gramlet._text.texts import Text
from gramlet._text.tokenizer import load_tokenizer
from gramlet._text.workloads import Workload, fact_items
from gramlet._util.arguments import refuse_unused
from gramlet._util.progress import Progress


class Questions(NamedTuple):
    known: Sequence[Fact]
    file: str | None
    prompt: str | None


def measure_checkpoint(
    source: Checkpoint,
    named: Mapping[str, Pack],
    baselines: Sequence[str] | None,
    sweep: Sweep,
    texts: Sequence[Text],
    facts: Questions,
    max_tokens: int,
    context: int | None,
    needs_kl: bool,
    progress: Progress | None,
    **loading_options: Any,
) -> dict[str, Any]:
    if attached_tables(source):
        raise GramletError(
            f"{source} is attached, so it has no original tables to compare with: evaluate the checkpoint "
            "that it was made from, and pass the pack"
        )
    bits_read, policies, recompute_gate = sweep
    task = task_of(source)
    if facts.known and task.name != NextToken.name:
        raise GramletError(f"{source} does not predict the next token, so it cannot answer facts: give text")
    if needs_kl and task.name == Encoding.name:
        raise GramletError(
            f"{source} outputs vectors and not probabilities, so it has no KL for max_kl to limit"
        )
    # Unreadable rows get their own error below.
    packs = [check_match(source, pack, trust_pack=True) for pack in named.values()]
    matrices = _replaced_tables(source, packs)
    if baselines and not matrices:
        raise GramletError(
            f"{source} has no n-gram table for a baseline to replace: pass a pack, which selects the tables"
        )
    if baselines is None:
        baselines = [USUAL_TYPE] if matrices else []
    baselines = list(dict.fromkeys(baselines))
    notes = [*task.notes, *check_baselines(baselines, matrices)]
    _check_sweep(packs, bits_read, policies)
    refuse_unused("without a ladder", recompute_gate=not (recompute_gate or any(map(_is_ladder, packs))))
    candidates = []
    model_id = calibration.calibrated_model(source, packs[0]) if packs else ""  # all hold the same tables
    for name, opened in zip(named, packs, strict=True):
        wanted = "frequency" in (policies or ()) and _is_ladder(opened)
        stored = wanted or calibration.is_calibrated(opened, model_id)
        candidates.append(
            Candidate(name, opened, calibration.read_calibration(opened, model_id) if stored else None)
        )

    tokenizer = load_tokenizer(source)
    length = window_length(source, context, max_tokens)
    if context is None and task.context:
        length = min(length, task.context)
    vocabulary = integer(source.config, "vocab_size")
    workloads = {"text": task.workload(texts, tokenizer, length, max_tokens, vocabulary)} if texts else {}
    if facts.known:
        workloads["facts"] = Workload(fact_items(facts.known, tokenizer, facts.prompt, length), vocabulary)
    originals = {matrix.name: original_table(matrix) for matrix in matrices}
    model = loading.load(source, originals, **loading_options)
    workloads = {name: task.completed(model, workload) for name, workload in workloads.items()}
    sites, rest = find_sites(model, originals), _backbone_bytes(source, list(originals))
    study = Study(model, task, rest, matrices, originals, sites, baselines, candidates, sweep)
    results: dict[str, Any] = {
        "tables": list(originals),
        "task": task.name,
        "settings": {
            "text": ", ".join(own.name for own in texts),
            "facts": facts.file,
            "prompt": facts.prompt,
            "context": length,
            "dtype": str(model.dtype).removeprefix("torch."),
            "recompute_gate": recompute_gate,
            "pooling": task.pooling,
        },
        **study.run(workloads, facts.known, progress),
    }
    results["notes"] = notes + results["notes"]
    return results


def _backbone_bytes(source: Checkpoint, tables: list[str]) -> int:
    """The stored size without the tables. For an adapter, it includes the base model."""
    base = Backbone(open_base(source), ()).bytes if needs_base(source) else 0
    return base + Backbone(source, tables).bytes


def _replaced_tables(source: Checkpoint, packs: list[Pack]) -> list[Matrix]:
    for other in packs[1:]:
        if set(other) != set(packs[0]):
            raise GramletError(
                f"{packs[0].path} and {other.path} hold different tables: evaluate them separately"
            )
    return find_tables(source, list(packs[0])) if packs else family_tables(source)


def _is_ladder(pack: Pack) -> bool:
    return any(table.levels > 1 for table in pack.values())


def _check_sweep(
    packs: list[Pack], bits_read: Sequence[float] | None, policies: Sequence[str] | None
) -> None:
    for policy in policies or ():
        calibration.check_policy(policy)
    levels = [table.levels for pack in filter(_is_ladder, packs) for table in pack.values()]
    if (bits_read or policies) and not levels:
        raise GramletError(
            "budgets and policies apply to a ladder of several levels, and none of the packs is such a ladder"
        )
    for budget in bits_read or ():
        calibration.check_budget(budget, min(levels))
