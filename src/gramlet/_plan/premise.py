"""One trellis serves all rows because they look like independent Gaussian noise. Test that on a sample."""

from dataclasses import dataclass

import numpy as np

MAX_ROWS = 4096
MIN_ROWS = 8


@dataclass(frozen=True)
class RowStatistics:
    kurtosis: float  # of values, with each row scaled to one norm as the encoder does
    spectral_flatness: float  # geometric over arithmetic mean of the covariance's eigenvalues
    top_direction: float  # share of the energy along the strongest one
    norm_spread: float  # the 99th percentile of row norms over the 1st
    neighbour_cosine: float  # mean |cosine| with the most similar other row


def row_statistics(rows: np.ndarray) -> RowStatistics:
    """Of non-zero float64 rows."""
    norms = np.linalg.norm(rows, axis=1)
    units = rows / norms[:, None]
    cosines = units @ units.T
    spectrum = np.linalg.eigvalsh(units.T @ units if rows.shape[1] < len(rows) else cosines)
    spectrum = spectrum.clip(min=spectrum[-1] * 1e-9)
    np.fill_diagonal(cosines, 0)
    low, high = np.percentile(norms, [1, 99])
    return RowStatistics(
        kurtosis=float(np.mean(units**4) / np.mean(units**2) ** 2),
        spectral_flatness=float(np.exp(np.log(spectrum).mean()) / spectrum.mean()),
        top_direction=float(spectrum[-1] / spectrum.sum()),
        norm_spread=float(high / low),
        neighbour_cosine=float(np.abs(cosines).max(axis=1).mean()),
    )


@dataclass(frozen=True)
class Premise:
    rows: RowStatistics
    gaussian: RowStatistics  # of noise with the sample's shape, since a finite sample is never quite flat
    findings: tuple[str, ...]


def examine(rows: np.ndarray, means: np.ndarray) -> Premise | None:
    """`means` are each row's own. Gives None if too few rows are non-zero to say anything."""
    stride = -(-len(rows) // MAX_ROWS)
    plain = rows[::stride].astype(np.float64)
    centred = plain - means[::stride]
    shorter = np.linalg.norm(centred, axis=1) < np.linalg.norm(plain, axis=1)
    coded = np.where(shorter[:, None], centred, plain)
    coded = coded[coded.any(axis=1)]
    if len(coded) < MIN_ROWS:
        return None
    found, expected = (
        row_statistics(coded),
        row_statistics(np.random.default_rng(0).standard_normal(coded.shape)),
    )
    checks = {
        "heavy tails: a basis mends them, in a table long enough to pay for one": found.kurtosis
        > 1.5 * expected.kurtosis,
        "correlated columns: a basis gains from them": (
            found.spectral_flatness < 0.8 * expected.spectral_flatness
            or found.top_direction > expected.top_direction + 0.05
        ),
        "uneven norms: harmless, since each row has its own gain": found.norm_spread
        > 2 * expected.norm_spread,
        "similar rows: a fitted codebook could do better": (
            1 - found.neighbour_cosine**2 < 0.8 * (1 - expected.neighbour_cosine**2)
        ),
    }
    return Premise(found, expected, tuple(finding for finding, holds in checks.items() if holds))
