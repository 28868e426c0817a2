"""Choose the shipped program for each rate, effort and width. tools/search_programs.py finds them."""

import json
import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from gramlet._codecs.program import MAX_LEVELS, Program, Search
from gramlet._errors import GramletError
from gramlet._util.arguments import whole_number

PROGRAMS_FILE = Path(__file__).with_name("programs.json")
DEFAULT_BITS, MAX_BITS = 2, 6
EFFORTS = ("fast", "default", "best")
# The number of values that are searched before the ring's seam. A table's id depends on it.
SEAM = {"fast": 32, "default": 48, "best": 256}
DEFAULT_FORMAT_SEAM = 80  # at 2 bits, a longer seam lowers the error more cheaply than a window bit
RING_SEAM = {"fast": 16, "default": 32, "best": 256}  # smaller, because a row in a basis has several seams
LONG_RING = 128  # values; in a shorter ring, the default effort's window gains nothing
# For each rate, the window for short rings and then for the three efforts (`best` may have several). Each
# extra window bit doubles the work.
WINDOW_BITS = {1: (5, 8, 10, 13), 2: (6, 10, 11, 12, 14, 16), 3: (7, 9, 12, 14), 4: (8, 10, 12, 14)}
LONGEST_AT_16 = 1024  # values; a 16-bit window stores up to 256 kB of choices per value
# A level's weight follows the RMS of the Gaussian residual that it encodes.
TRELLIS_WEIGHTS = (128, 67, 35, 18)
SIGN_WEIGHTS = (120, 73, 40, 23)
SIGNS = Program(1, 5, 2**15, 0, (-127,) * 32 + (127,) * 32)  # the label depends on a window's first bit alone


@dataclass(frozen=True)
class Format:
    """What the user asked for: CP at some `bits`, or a `ladder` of 1-bit levels."""

    bits: float | None = None  # a mean over the row
    ladder: int | None = None
    signs: bool = False
    effort: str = "default"
    basis: bool | None = None  # by default, only if it saves space

    def __post_init__(self) -> None:
        if self.bits is not None:
            if type(self.bits) not in (int, float) or not 1 <= self.bits <= MAX_BITS:
                raise GramletError(f"bits must be a number from 1 to {MAX_BITS}, not {self.bits!r}")
            object.__setattr__(self, "bits", self.bits if self.bits % 1 else int(self.bits))
        if self.ladder is not None:
            whole_number(self.ladder, "ladder", most=MAX_LEVELS)
        if self.basis not in (None, True, False):
            raise GramletError(f"basis must be True, False or None, not {self.basis!r}")
        if self.basis is False and self.needs_basis:
            raise GramletError(f"without a basis, bits must be 1, 2, 3 or 4, not {self.bits}")
        if self.basis and self.signs:
            raise GramletError("--signs cannot be combined with --basis")
        if self.bits and self.ladder:
            raise GramletError("pass either bits or ladder, not both: a ladder always has one bit per level")
        if self.signs and not self.ladder:
            raise GramletError("signs applies only to the levels of a ladder: pass ladder too")
        if self.effort not in EFFORTS:
            raise GramletError(f"effort must be fast, default or best, not {self.effort!r}")

    def __str__(self) -> str:
        size = f"--ladder {self.ladder}" if self.ladder else f"--bits {self.bits or DEFAULT_BITS}"
        basis = {None: "", True: " --basis", False: " --no-basis"}[self.basis]
        return f"{size} --signs" if self.signs else f"{size} --effort {self.effort}{basis}"

    @property
    def level_bits(self) -> float:
        return 1 if self.ladder else self.bits or DEFAULT_BITS

    @property
    def is_plain(self) -> bool:
        """Whether the user has ruled out a basis."""
        return self.basis is False or self.signs

    @property
    def needs_basis(self) -> bool:
        return bool(self.basis) or self.level_bits not in WINDOW_BITS

    def code_bytes(self, width: int) -> int:
        """The bytes of one level's code, without its gain."""
        return math.ceil(round(self.level_bits * width / 8, 6))

    def ring_code(self, bits: int, size: int) -> tuple[Program, Search]:
        """The code for `size` coordinates of a basis. Its gain restores the norm, except in a ladder."""
        effort = self.effort if size >= LONG_RING or self.effort == "best" else "fast"
        program, search = Format(bits, effort=effort).code(size)
        seam = search.seam and RING_SEAM[self.effort]
        return program, replace(search, seam=seam, restore_norm=not self.ladder)

    @property
    def codec(self) -> Literal["cp", "ladder", "signs"]:
        return "signs" if self.signs else "ladder" if self.ladder else "cp"

    def code(self, width: int) -> tuple[Program, Search]:
        if self.signs:
            # Rows are scaled up, so that no value rounds to zero. Restoring the norm would add 11% of error.
            return replace(SIGNS, weights=SIGN_WEIGHTS[: self.ladder]), Search(127, 8, restore_norm=False)
        bits = int(self.level_bits)
        shortest, *by_effort = WINDOW_BITS[bits]
        # Paths need room to settle on a state at the seam, so narrow rows do better with a shorter window.
        windows = by_effort[: None if self.effort == "best" else EFFORTS.index(self.effort) + 1]
        windows = [window for window in windows if window < 16 or width <= LONGEST_AT_16]
        fitting = [window for window in windows if width >= max(40, (window - bits) ** 2 / bits)]
        program, input_rms = _load(f"{bits}:{max(fitting, default=shortest)}")
        if self.ladder:
            program = replace(program, weights=TRELLIS_WEIGHTS[: self.ladder])
        seam = DEFAULT_FORMAT_SEAM if (bits, self.effort) == (DEFAULT_BITS, "default") else SEAM[self.effort]
        return program, Search(input_rms, seam if fitting else 0)


def shipped_shapes() -> list[str]:
    return [f"{bits}:{window}" for bits, windows in WINDOW_BITS.items() for window in windows]


@cache
def _load(shape: str) -> tuple[Program, float]:
    fields = json.loads(PROGRAMS_FILE.read_bytes())[shape]
    input_rms = fields.pop("input_rms")
    return Program(**fields | {"alphabet": tuple(fields["alphabet"])}), input_rms
