"""Choose how to encode a table. It gets a basis if the user asks for one, or if that saves space."""

import copy
import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from gramlet._codecs.allocation import least_error
from gramlet._codecs.basis import MAX_BASIS_WIDTH, Basis
from gramlet._codecs.catalogue import MAX_BITS, Format
from gramlet._codecs.coding import Coding, ExactRows
from gramlet._codecs.fitting import Spectrum, clip_norms, fit_basis, gram, spectrum_of
from gramlet._codecs.program import MIN_WIDTH, Means
from gramlet._compress.centering import choose_means
from gramlet._compress.outliers import gaussian_error, outlier_limit, room_for_outliers
from gramlet._compress.sensitivity.metric import Metric
from gramlet._compress.sensitivity.request import Reader
from gramlet._errors import GramletError
from gramlet._kernels import cpu
from gramlet._pack.manifest import Reading
from gramlet._sources.matrix import Matrix
from gramlet._sources.sampling import Sample, take_ends, take_sample

WORTHWHILE = 0.1  # the share of the error that a basis must save, after charging for its own bytes
MOST_OVERHEAD = 1.0  # bits per value; a basis whose matrices would add more is only a last resort
MOST_ERROR = 0.5  # with more, most of the table would be lost. One bit per value leaves 0.3 on Gaussian rows
FITTED_ROWS_PER_COLUMN, MOST_FITTED_VALUES = 16, 2**26
MAX_MATRIX_BYTES = 2**30
TRIAL_VALUES, SPARED_ROWS = 2**18, 8  # at most one in SPARED_ROWS sampled rows is held out for trials
NEARBY_VALUES = 2**20
# The weight of a ladder's level relative to the one before. All lookups read level 1, and most stop there.
DEEPER_WEIGHT = 0.125
SCREENED_ROWS = 2048
# Rows that are within both of these limits count as white Gaussian noise.
GAUSSIAN_KURTOSIS, FLAT_SPREAD = 3.3, 0.15


class Choice(NamedTuple):
    coding: Coding
    reading: Reading | None = None
    outlier_limit: float = math.inf  # a row with more relative error is kept exact
    error: float = 0.0  # of level 1 on the trial rows, in the model's metric if it has one; 0 if not tried


class Chooser:
    """Holds what all formats of one table share: its sample, its means and its spectra."""

    def __init__(self, matrix: Matrix, sample: Sample, reader: Reader, threads: int) -> None:
        self._matrix, self._sample, self._metric, self._threads = matrix, sample, reader.metric, threads
        self.means = choose_means(matrix, sample)
        self._centers = self.means or Means.zero(matrix.width)
        self._width = matrix.width // matrix.slices
        self._exact = None if reader.exact is None else exact_rows_of(matrix, reader.exact)
        self._spectra: dict[tuple[int, ...], list[list[Spectrum]]] = {}
        picks = slice(None, None, max(SPARED_ROWS, len(sample.ids) * matrix.width // TRIAL_VALUES))
        self.trial = Sample(sample.ids[picks], sample.rows[picks])  # no basis is fitted to these

    def with_fewer_rows(self, step: int) -> "Chooser":
        """A copy that tries formats on only one in `step` of the trial rows."""
        fewer = copy.copy(self)
        fewer.trial = Sample(self.trial.ids[::step], self.trial.rows[::step])
        return fewer

    def choose(self, wanted: Format) -> Choice:
        if wanted.is_plain:
            return Choice(self.plain(wanted))
        if metric := self._metric:
            coding = self._in_basis(wanted, metric.starts)
            spectra, bits = self._spectra[metric.starts], wanted.level_bits * coding.code.levels
            limit = least_error(np.concatenate([own.variances for run in spectra for own in run]), bits)
            reading = Reading(
                metric.kind, self.reader_errors(coding), float(f"{limit * self._share_left:.4g}")
            )
            return self._try(wanted, coding, 0)[0]._replace(reading=reading, error=reading.errors[0])
        runs = [
            starts
            for starts in dict.fromkeys([(0,), self._matrix.head_starts])
            if self._is_affordable(starts)
        ]
        options = []
        if wanted.needs_basis:
            runs = runs or [(0,)]
        else:
            options.append(self._try(wanted, self.plain(wanted), math.log(1 - WORTHWHILE, 4)))
            if self._needs_rescue(wanted, options[0][0]):
                runs = runs or [(0,)]
            elif not (runs and self._width >= 2 * MIN_WIDTH and self._looks_uneven):
                runs = []
        options += [
            self._try(wanted, self._in_basis(wanted, starts), self._overhead(starts)) for starts in runs
        ]
        return min(options, key=lambda option: (option[0].error > MOST_ERROR, option[1]))[0]

    def without_basis(self, wanted: Format) -> Choice:
        return self._try(wanted, self.plain(wanted), 0)[0]

    def plain(self, wanted: Format) -> Coding:
        return Coding(*wanted.code(self._width), self._centers, self._matrix.slices, self._exact)

    def reader_errors(self, coding: Coding) -> tuple[float, ...]:
        """The relative error in the model's metric after each level. It is empty if there is no metric."""
        if not (metric := self._metric):
            return ()
        ids, rows = self.trial.ids, self.trial.rows
        energy = metric.energy(ids, rows) or 1
        decoded = cpu.round_trip(coding.of_rows(ids), rows, self._threads)
        return tuple(float(f"{metric.energy(ids, level - rows) / energy:.4g}") for level in decoded)

    @property
    def _share_left(self) -> float:
        """The share of the rows' energy in the metric that remains after centering."""
        metric, (ids, rows) = cast(Metric, self._metric), (self.trial.ids, self.trial.rows)
        return metric.energy(ids, self._centered(self.trial)) / (metric.energy(ids, rows) or 1)

    def _try(self, wanted: Format, coding: Coding, overhead: float) -> tuple[Choice, float]:
        """The choice and its error on the trial rows, after charging for its outliers and `overhead` bits."""
        trial = self._encode(coding, self.trial)
        limit = outlier_limit(wanted, trial.row_errors)
        is_outlier = trial.row_errors > limit
        errors = trial.squares[~is_outlier, 1:].sum(axis=0)
        choice = Choice(coding, None, limit, float(errors[0] / (trial.squares[:, 0].sum() or 1)))
        outliers = is_outlier.mean() * self._matrix.rows
        if isinstance(coding.code, Basis):
            outliers += np.count_nonzero(self._encode(coding, self._ends).row_errors > limit)
            if outliers > room_for_outliers(coding) / 2:  # the rest of the table may well have more
                return choice, math.inf
        weights = DEEPER_WEIGHT ** np.arange(len(errors))
        overhead += outliers / self._matrix.rows * (32 + 64 / self._matrix.width)
        # One more bit per value would cut the error to a quarter.
        return choice, math.prod(errors ** (weights / weights.sum())) * 4**overhead

    def _encode(self, coding: Coding, sample: Sample) -> cpu.Encoded:
        return cpu.encode(coding.of_rows(sample.ids), sample.rows, 0, self._threads)

    @cached_property
    def _ends(self) -> Sample:
        return take_ends(self._matrix)

    def _overhead(self, starts: tuple[int, ...]) -> float:
        """The basis's size in bits per value: a byte per matrix entry, and about four scales per column."""
        return 8 * len(starts) * (self._width + 16) / self._matrix.rows

    def _is_affordable(self, starts: tuple[int, ...]) -> bool:
        return self._overhead(starts) <= MOST_OVERHEAD and not basis_obstacle(self._matrix, len(starts))

    def _needs_rescue(self, wanted: Format, plain: Choice) -> bool:
        """Whether the plain code does so badly that even a costly basis may do better."""
        most, overhead = MOST_ERROR, self._overhead((0,))
        if overhead > MOST_OVERHEAD:  # a cheaper basis is tried anyway if the rows look uneven
            # A basis makes any rows about Gaussian.
            most = min(most, gaussian_error(wanted.level_bits) * 4 ** min(overhead, MAX_BITS))
        return plain.error > most and not basis_obstacle(self._matrix)

    def _centered(self, sample: Sample) -> np.ndarray:
        """Center the rows as the encoder does, which is only where that shortens them."""
        if not self.means:
            return sample.rows
        centered = sample.rows - self.means.of(sample.ids)
        before, after = (
            np.einsum("ij,ij->i", rows, rows, dtype=np.float64) for rows in (sample.rows, centered)
        )
        return np.where((after < before)[:, None], centered, sample.rows)

    @cached_property
    def _looks_uneven(self) -> bool:
        """Test quickly for heavy tails or an uneven spectrum, so that Gaussian tables skip the fitting."""
        picks = slice(None, None, -(-len(self._sample.ids) // SCREENED_ROWS))
        rows = self._centered(Sample(self._sample.ids[picks], self._sample.rows[picks]))
        for columns in np.hsplit(rows, self._matrix.slices):
            if count := len(units := clip_norms(columns[columns.any(axis=1)], 0)):
                # The variance of the eigenvalues over their squared mean, minus the bias of a finite sample.
                spread = self._width * (np.square(gram(units)).sum() - count) / count**2 - 1
                if (
                    spread > FLAT_SPREAD
                    or np.square(np.square(units)).mean() * self._width**2 > GAUSSIAN_KURTOSIS
                ):
                    return True
        return False

    def _in_basis(self, wanted: Format, starts: tuple[int, ...]) -> Coding:
        if obstacle := basis_obstacle(self._matrix, len(starts)):
            raise GramletError(f"{self._matrix.name} is {obstacle}")
        if starts not in self._spectra:
            self._spectra[starts] = list(self._measure(starts))
        basis = fit_basis(self._spectra[starts], starts, wanted)
        return Coding(basis, None, self._centers, self._matrix.slices, self._exact)

    def _measure(self, starts: tuple[int, ...]) -> Iterator[list[Spectrum]]:
        matrix, metric, sample = self._matrix, self._metric, self._sample
        values = min(FITTED_ROWS_PER_COLUMN * self._width * len(starts) * matrix.width, MOST_FITTED_VALUES)
        if values > sample.rows.size and len(sample.ids) < matrix.rows:
            sample = take_sample(matrix, values)
        fitted = ~np.isin(sample.ids, self.trial.ids) & ~np.isin(
            sample.ids, self._exact.ids if self._exact else []
        )
        for run, (first, end) in enumerate(itertools.pairwise((*starts, matrix.rows))):
            own = (first <= sample.ids) & (sample.ids < end)
            own = own & fitted if (own & fitted).any() else own
            rows = self._centered(Sample(sample.ids[own], sample.rows[own]))
            yield [
                spectrum_of(columns, metric.for_fitting(run, index) if metric else None)
                for index, columns in enumerate(np.hsplit(rows, matrix.slices))
            ]


def require_usable(name: str, error: float) -> None:
    if not error <= MOST_ERROR:
        raise GramletError(
            f"most of {name} would be lost: its error would be about {error:.2g}, and the limit is "
            f"{MOST_ERROR}. Ask for more bits with --bits, or pass --no-basis to accept any error"
        )


def basis_obstacle(matrix: Matrix, runs: int = 1) -> str | None:
    """The reason why a table cannot have a basis (or one per hash head, if `runs` > 1), or None."""
    width, starts = matrix.width // matrix.slices, matrix.head_starts if runs > 1 else (0,)
    if width > MAX_BASIS_WIDTH:
        return f"too wide for a basis: it has {width:,} columns, and the limit is {MAX_BASIS_WIDTH:,}"
    if (size := runs * matrix.width * width) > MAX_MATRIX_BYTES:
        return (
            f"too wide for a basis: its matrices would take {size:,} bytes, and the limit is "
            f"{MAX_MATRIX_BYTES:,}"
        )
    if (rows := min(np.diff([*starts, matrix.rows]))) < width:
        return f"too short for a basis: a matrix of {width:,} columns would serve only {rows:,} rows"
    return None


def exact_rows_of(matrix: Matrix, ids: np.ndarray) -> ExactRows:
    """Read these rows. Nearby rows share one read, because each read from the Hub is a request."""
    runs = np.split(ids, np.flatnonzero(np.diff(ids * matrix.width // NEARBY_VALUES)) + 1)
    rows = [matrix.read(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs]
    return ExactRows(ids, np.concatenate(rows))
