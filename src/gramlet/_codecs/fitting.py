"""Fit a basis to sampled rows, and to the metric in which the model sees an error."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gramlet._codecs.allocation import allocate
from gramlet._codecs.basis import MAX_ENTRY, Basis
from gramlet._codecs.catalogue import Format

# A share of the metric's mean eigenvalue. It bounds the error in unread directions, and lets the matrix
# entries fit in 7 bits.
DAMPING = 0.01
# Longer rows have more error and so count for more, but a few outliers must not dominate.
LONGEST_QUANTILE = 0.99
LEAST_VARIANCE = 1e-7  # a share of the mean variance, for directions in which no sampled row varies


class Spectrum(NamedTuple):
    """The eigenvalues and eigenvectors of one run and slice."""

    variances: np.ndarray  # [coordinates], descending, with a mean of 1
    directions: np.ndarray  # [coordinates, columns], orthonormal in the metric


def spectrum_of(rows: np.ndarray, metric: np.ndarray | None) -> Spectrum:
    """The spectrum of `rows`, which must already be centered."""
    width = rows.shape[1]
    root = inverse_root = np.eye(width)
    if metric is not None:
        strengths, axes = np.linalg.eigh(metric * (width / np.trace(metric)))
        strengths = np.sqrt(strengths.clip(min=0) + DAMPING)
        root, inverse_root = (axes * strengths) @ axes.T, (axes / strengths) @ axes.T
    variances, axes = np.linalg.eigh(root @ _second_moment(clip_norms(rows, LONGEST_QUANTILE)) @ root)
    variances = (variances / variances.mean()).clip(min=LEAST_VARIANCE)
    return Spectrum(variances[::-1], axes.T[::-1] @ inverse_root)


def clip_norms(rows: np.ndarray, quantile: float) -> np.ndarray:
    """Divide the rows by this quantile of their norms, as float32, and clip their norms to 1."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    unit = np.quantile(norms[norms > 0], quantile) if norms.any() else 1
    return np.divide(rows, norms.clip(min=unit)[:, None], out=np.empty(rows.shape, np.float32))


def gram(rows: np.ndarray) -> np.ndarray:
    """The copy avoids BLAS's ssyrk, which OpenBLAS gets wrong on some Arm CPUs, such as Apple's M4."""
    return rows.T @ rows.copy()


def _second_moment(rows: np.ndarray) -> np.ndarray:
    """The second moment with Ledoit-Wolf shrinkage, so that sampling noise is not taken for structure."""
    (count, width), moment = rows.shape, gram(rows).astype(np.float64) / len(rows)
    flat = np.eye(width) * (np.trace(moment) / width or 1)
    spread = np.square(moment - flat).sum()
    noise = (np.square(np.einsum("ij,ij->i", rows, rows)).mean() - np.square(moment).sum()) / count
    share = 1 if noise >= spread or not moment.any() else max(noise, 0) / spread
    return (1 - share) * moment + share * flat


def fit_basis(spectra: Sequence[Sequence[Spectrum]], starts: tuple[int, ...], wanted: Format) -> Basis:
    """Fit a basis to `spectra`, which are indexed by run and then by slice."""
    # A ring's error is its mean variance times its mean error weight. That is least when the two are equal in
    # each coordinate, which is halfway between the model's metric and whitened coordinates.
    spreads = np.sqrt([[own.variances for own in run] for run in spectra])
    directions = np.array([[own.directions for own in run] for run in spectra], np.float32)
    directions *= np.sqrt(spreads, dtype=np.float32)[..., None]
    allocation = allocate(spreads.mean(axis=(0, 1)), wanted)
    entries, scales, rng = np.empty(directions.shape, np.int8), [], np.random.default_rng(0)
    for start, stop in itertools.pairwise(allocation.edges):
        # A random rotation evens out the variances between two edges, and makes heavy tails Gaussian.
        rotation = np.linalg.qr(rng.standard_normal((stop - start, stop - start))).Q.astype(np.float32)
        turned = rotation @ directions[:, :, start:stop]
        scales.append(np.abs(turned).max(axis=2).clip(min=1e-12) / MAX_ENTRY)
        entries[:, :, start:stop] = np.rint(turned / scales[-1][:, :, None])
    # The encoder inverts the matrices as they are stored, so their rounding adds almost no error.
    basis = Basis(allocation, starts, entries, np.stack(scales, axis=2))
    return replace(basis, analysis=basis.inverse())
