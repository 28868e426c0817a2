"""Every variant of a model on every workload."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gramlet._errors import GramletError
from gramlet._evaluation.comparison import FactScorer, compare, text_figures
from gramlet._evaluation.gates import gate_by_frequency, gate_correlation
from gramlet._evaluation.tables import ComputedTable, baseline_tables
from gramlet._evaluation.variants import AtLevel, Switchboard, Variant
from gramlet._gaterq import observation
from gramlet._gaterq.calibration import POLICIES, Calibration, ladder_errors
from gramlet._gaterq.refinement import set_budget
from gramlet._gaterq.scores import NO_COUNTS, Site
from gramlet._pack.pack import Pack
from gramlet._progress import Odometer, Progress
from gramlet._sources.matrix import Matrix
from gramlet._text.facts import Fact
from gramlet._text.workloads import Workload

BUDGETS = (1.25, 1.5, 2.1, 3)
BUDGET_TOLERANCE = 0.05  # bits


class Candidate(NamedTuple):
    name: str
    pack: Pack
    calibration: Calibration | None

    @property
    def levels(self) -> int:
        return min(table.levels for table in self.pack.values())

    def variant(self, name: str, tables: Mapping[str, Any], levels: int, **details: Any) -> Variant:
        """One that needs the first `levels` to be stored."""
        entries = self.pack._manifest.tables
        size = sum(e.packed_bytes - (self.levels - levels) * e.rows * e.row_bytes(0) for e in entries)
        return Variant(name, entries[0].codec, tables, size, self.name, **details)


class Sweep(NamedTuple):
    budgets: Sequence[float] | None
    policies: Sequence[str] | None
    recompute_gate: bool


class Study:
    def __init__(
        self,
        model: Any,
        matrices: Sequence[Matrix],
        originals: Mapping[str, ComputedTable],
        sites: Mapping[str, Site],
        baselines: list[str],
        candidates: Sequence[Candidate],
        sweep: Sweep,
    ) -> None:
        self._board, self._sites, self._sweep = Switchboard(model, originals), sites, sweep
        self._gated = [name for name, site in sites.items() if site.gated]
        self._ladders = [c for c in candidates if c.levels > 1 and set(c.pack) == set(sites)]
        if (sweep.budgets or sweep.policies) and not self._ladders:
            raise GramletError("a budget applies to n-gram memory, and these tables are not a memory's")
        if "gate" in (sweep.policies or ()) and not self._gated:
            raise GramletError("the gate policy needs a gate, and this model's memory has none")

        self._fixed = [Variant("original", "original", {}, sum(matrix.stored_bytes for matrix in matrices))]
        fitted = {
            matrix.name: baseline_tables(matrix, originals[matrix.name], baselines) for matrix in matrices
        }
        for baseline in baselines:
            tables = {name: each[baseline] for name, each in fitted.items()}
            size = round(sum(table.rows * table.row_bytes for table in tables.values()))
            self._fixed.append(Variant(baseline, "baseline", tables, size))
        for candidate in candidates:
            for level in range(1, candidate.levels + 1):
                name = candidate.name if candidate.levels == 1 else f"{candidate.name}, level {level}"
                self._fixed.append(
                    candidate.variant(name, {n: AtLevel(t, level) for n, t in candidate.pack.items()}, level)
                )

    def run(
        self, workloads: Mapping[str, Workload], facts: Sequence[Fact], progress: Progress | None
    ) -> dict[str, Any]:
        swept = sum(1 + len(self._policies(ladder)) * len(self._budgets(ladder)) for ladder in self._ladders)
        passes = len(self._fixed) + bool(self._gated) + swept
        advance = Odometer(passes * sum(workload.tokens for workload in workloads.values()), progress)
        notes = [
            f"{ladder.name} is not calibrated for this model, so the frequency policy has no row counts."
            for ladder in self._ladders
            if ladder.calibration is None and not self._sweep.policies
        ]
        results = {
            name: self._measure(workload, facts if name == "facts" else (), advance)
            for name, workload in workloads.items()
        }
        for name, measured in results.items():
            for variant in measured["variants"]:
                served = variant["calibrated_bits_read"]
                if served and abs(served - variant["budget"]) > BUDGET_TOLERANCE:
                    notes.append(
                        f"On the {name}, the stored thresholds of {variant['pack']} miss their budgets: see "
                        "“as calibrated”. Calibrate on text like that which will be served."
                    )
        return results | {"notes": list(dict.fromkeys(notes))}

    def _measure(
        self, workload: Workload, facts: Sequence[Fact], advance: Callable[[int], None]
    ) -> dict[str, Any]:
        variants, exact = [replace(variant) for variant in self._fixed], {}
        observe = partial(observation.observe, self._board.model, self._sites, workload, advance=advance)
        if self._gated:
            self._board.connect({})
            exact = observe(ladder=False)
        repeated = any(len(fact.answers) > 1 for fact in facts)  # a prompt is read once for each answer
        gates: dict[str, Any] = {
            name: {
                "by_frequency": [] if repeated else gate_by_frequency(exact[name], workload),
                "level_1_correlation": {},
            }
            for name in self._gated
        }
        for ladder in self._ladders:
            self._board.connect(ladder.pack)
            seen = observe(ladder=True)
            for name in self._gated:
                correlation = gate_correlation(exact[name], seen[name])
                gates[name]["level_1_correlation"][ladder.name] = correlation
            counts = ladder.calibration.counts if ladder.calibration else dict.fromkeys(seen, NO_COUNTS)
            variants += self._budgeted(ladder, observation.summarise(self._sites, seen, counts))

        tallies = compare([partial(variant.logits, self._board) for variant in variants], workload, advance)
        figures = (
            FactScorer(facts, workload, tallies[0]).figures
            if facts
            else partial(text_figures, original=tallies[0])
        )
        return {
            "tokens": workload.tokens,
            "units": workload.items[-1].unit + 1,
            "variants": [v.describe() | figures(own) for v, own in zip(variants, tallies, strict=True)],
            "gates": gates,
        }

    def _budgeted(self, ladder: Candidate, fitted: Calibration) -> list[Variant]:
        """Thresholds are `fitted` to the workload, so that policies are compared at equal reads."""
        variants, errors = [], ladder_errors(ladder.pack)
        for policy in self._policies(ladder):
            for budget in self._budgets(ladder):
                thresholds = fitted.thresholds(policy, budget, errors)
                refine = partial(
                    set_budget, self._sites, fitted, thresholds, policy, self._sweep.recompute_gate
                )
                name = f"{ladder.name}, {policy} at {budget:g}"
                variant = ladder.variant(
                    name, ladder.pack, ladder.levels, policy=policy, budget=budget, refine=refine
                )
                if ladder.calibration:
                    stored = ladder.calibration.thresholds(policy, budget, errors)
                    variant.calibrated_bits_read = fitted.bits_read(policy, stored)
                variants.append(variant)
        return variants

    def _budgets(self, ladder: Candidate) -> Sequence[float]:
        default = [budget for budget in BUDGETS if budget < ladder.levels]
        return default if self._sweep.budgets is None else self._sweep.budgets

    def _policies(self, ladder: Candidate) -> Sequence[str]:
        unusable = {"gate": not self._gated, "frequency": ladder.calibration is None}
        return self._sweep.policies or [policy for policy in POLICIES if not unusable.get(policy)]
