"""Outliers are rows whose error is far larger than that of the other rows. They are kept exact."""

import math

import numpy as np

from gramlet._codecs.allocation import RING_ERRORS
from gramlet._codecs.catalogue import Format
from gramlet._codecs.coding import MAX_EXACT_ROWS, Coding
from gramlet._errors import GramletError

MOST_VALUES = 2**24  # in a table's outliers, which are held in RAM as float32
USUAL_QUANTILE, USUAL_MARGIN = 0.9, 2.5
LEAST_LIMIT = 0.05


class TooManyOutliersError(GramletError):
    """A basis that did well on the sampled rows does not suit the rest of its table."""

    def __init__(self, table: str) -> None:
        super().__init__(f"the basis of {table} fits too many rows badly to keep them all exact")
        self.table = table


def gaussian_error(bits: float) -> float:
    """About the error on Gaussian rows. Each bit per value divides it by four."""
    return RING_ERRORS[2] * 4 ** (2 - bits)


def outlier_limit(wanted: Format, sampled_errors: np.ndarray) -> float:
    """The relative error above which a row is an outlier, which is the error expected of half its bits.

    If many rows come near that, as narrow rows do, an outlier must also stand out from them.
    """
    if wanted.signs or wanted.basis is False:
        return math.inf
    usual = float(np.quantile(sampled_errors, USUAL_QUANTILE)) if len(sampled_errors) else 0.0
    expected = gaussian_error(wanted.level_bits * (wanted.ladder or 1))
    return max(math.sqrt(expected), USUAL_MARGIN * usual, LEAST_LIMIT)


def room_for_outliers(coding: Coding) -> int:
    return min(MAX_EXACT_ROWS - (len(coding.exact.ids) if coding.exact else 0), MOST_VALUES // coding.width)
