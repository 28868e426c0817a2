"""The calibration of a ladder for one model: the quantiles of each policy's scores."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gramlet._attach.backbone import Backbone
from gramlet._attach.foreign import foreign_files
from gramlet._errors import GramletError
from gramlet._pack.manifest import CALIBRATIONS, arrays_crc32
from gramlet._pack.pack import Pack
from gramlet._sources.tensors import Checkpoint
from gramlet._transaction import replacing

VERSION = 1  # change it with the score formula too, or old quantiles would miss every budget
POLICIES = ("damage", "gate", "frequency", "random")
# These policies estimate how much a row's error matters, so they also choose how many levels to read. The
# other policies only rank lookups.
WEIGHING_POLICIES = ("damage", "gate")
QUANTILES = np.linspace(0, 1, 2049)

# sorted int64 row ids, and how often the calibration text read each
RowCounts = tuple[np.ndarray, np.ndarray]


def ladder_errors(pack: Pack) -> np.ndarray:
    """The error after each level, averaged over the tables."""
    if any(entry.codec == "cp" for entry in pack.manifest.tables):
        raise GramletError(
            f"{pack.path} is a CP pack, whose rows have no levels: a budget needs a pack made with --ladder"
        )
    return np.mean([entry.errors for entry in pack.manifest.tables], axis=0)


def check_budget(bits_read: float, levels: int) -> None:
    if (
        isinstance(bits_read, bool)
        or not isinstance(bits_read, int | float | np.number)
        or not 1 <= bits_read <= levels
    ):
        raise GramletError(f"bits_read is {bits_read!r}, which is outside this pack's levels: 1 to {levels}")


def check_policy(policy: str) -> None:
    if policy not in POLICIES:
        raise GramletError(f"unknown policy {policy!r}: choose from {', '.join(POLICIES)}")


@dataclass(frozen=True)
class Calibration:
    quantiles: Mapping[str, np.ndarray]  # by policy; the scores of all tables are pooled
    counts: Mapping[str, RowCounts]  # by table

    def thresholds(self, policy: str, bits_read: float, errors: Sequence[float] | np.ndarray) -> np.ndarray:
        """For each deeper level, the score above which a lookup reads it."""
        check_budget(bits_read, len(errors))
        if policy == "frequency" and policy not in self.quantiles:
            raise GramletError("the frequency policy needs row counts: calibrate with --policy frequency")
        if policy not in self.quantiles:
            raise GramletError(f"the {policy} policy needs a gate, and this model's memory has none")
        shares = np.clip(bits_read - np.arange(1, len(errors)), 0, 1)  # one level after another
        if policy in WEIGHING_POLICIES and 1 < bits_read < len(errors):
            # The benefit of a level is the score times the error that the level removes. The score is not
            # squared, since it only estimates the damage. Bisect for the benefit that spends the budget.
            removed = np.minimum.accumulate(np.maximum(-np.diff(errors), 1e-12))
            low, high = -100.0, 100.0
            for _ in range(60):
                middle = (low + high) / 2
                thresholds = np.exp(middle) / removed
                low, high = (
                    (middle, high) if self.bits_read(policy, thresholds) > bits_read else (low, middle)
                )
            return thresholds
        cuts = np.interp(1 - shares, QUANTILES, self.quantiles[policy])
        return np.select([shares == 0, shares == 1], [np.inf, -np.inf], cuts)

    def without_counts(self) -> "Calibration":
        """Remove the row counts. The hash is public, so they would reveal which phrases the text had."""
        quantiles = {policy: own for policy, own in self.quantiles.items() if policy != "frequency"}
        return Calibration(quantiles, dict.fromkeys(self.counts, (np.empty(0, np.int64),) * 2))

    def bits_read(self, policy: str, thresholds: np.ndarray) -> float:
        """The mean number of bits that these thresholds read on the calibration text."""
        return 1 + float((1 - np.interp(thresholds, self.quantiles[policy], QUANTILES)).sum())


def write_calibration(pack: Pack, model: str, calibration: Calibration) -> Path:
    """`model` is the checkpoint's fingerprint. Calibrations for other models are kept."""
    tensors = {f"quantiles/{policy}": values for policy, values in calibration.quantiles.items()}
    for name, (ids, counts) in calibration.counts.items():
        tensors |= {f"ids/{name}": ids, f"counts/{name}": counts}
    identity = {
        "version": VERSION,
        "model": model,
        "tables": _table_ids(pack),
        "crc32": arrays_crc32(tensors),
    }
    path = _path(pack, model)
    with replacing(path) as draft:
        draft.write_bytes(save(tensors, {"calibration": json.dumps(identity)}))
    return path


def calibrated_model(source: Checkpoint, pack: Pack) -> str:
    """The fingerprint to read a calibration by. Release 0.2 counted unrelated weight files in it too."""
    model = Backbone(source, pack).fingerprint()
    if is_calibrated(pack, model) or not foreign_files(source):
        return model
    return Backbone(source, pack, with_foreign=True).fingerprint()


def is_calibrated(pack: Pack, model: str) -> bool:
    return _path(pack, model).exists()


def read_calibration(pack: Pack, model: str) -> Calibration:
    path, advice = _path(pack, model), "run `gramlet calibrate` with this checkpoint and this pack"
    if not path.exists():
        others = any(pack.path.glob(CALIBRATIONS))
        state = "has thresholds only from another model" if others else "is not calibrated"
        raise GramletError(f"{pack.path} {state}: {advice}")
    try:
        with safe_open(path, framework="numpy") as file:
            identity = json.loads((file.metadata() or {})["calibration"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if identity["version"] > VERSION:
            raise GramletError(f"{path} has the newer format version {identity['version']}: upgrade gramlet")
        if (identity["model"], identity["tables"]) != (model, _table_ids(pack)):
            raise GramletError(f"{path} holds thresholds from another model or another pack: {advice}")
        if identity["crc32"] != arrays_crc32(tensors):
            raise ValueError("its checksum does not match")
        return Calibration(
            {
                policy: tensors[f"quantiles/{policy}"]
                for policy in POLICIES
                if f"quantiles/{policy}" in tensors
            },
            {name: (tensors[f"ids/{name}"], tensors[f"counts/{name}"]) for name in pack},
        )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise GramletError(f"{path} is damaged ({error}): {advice}") from error


def _path(pack: Pack, model: str) -> Path:
    return pack.path / CALIBRATIONS.replace("*", model)


def _table_ids(pack: Pack) -> list[str]:
    return [entry.id for entry in pack.manifest.tables]
