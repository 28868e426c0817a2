"""Which of the shipped programs serves each rate, effort and width. tools/search_programs.py finds them."""

import json
from functools import cache
from pathlib import Path

from gramlet._codecs.program import Program, Search
from gramlet._errors import GramletError

PROGRAMS_FILE = Path(__file__).with_name("programs.json")
EFFORTS = ("fast", "default", "best")
SEAM = {"fast": 32, "default": 48, "best": 256}  # values searched on each side of the ring's seam
# Each window bit doubles the work. For each rate: short rings, then the three efforts.
WINDOW_BITS = {1: (5, 8, 10, 13), 2: (6, 10, 12, 14), 3: (7, 9, 12, 14), 4: (8, 10, 12, 14)}


def check_settings(bits: int, effort: str) -> None:
    if type(bits) is not int or bits not in WINDOW_BITS:
        raise GramletError(f"bits must be 1, 2, 3 or 4, not {bits!r}")
    if effort not in EFFORTS:
        raise GramletError(f"effort must be {', '.join(EFFORTS[:-1])} or {EFFORTS[-1]}, not {effort!r}")


def choose_code(bits: int, effort: str, width: int) -> tuple[Program, Search]:
    shortest, *by_effort = WINDOW_BITS[bits]
    # Paths need room to settle on a state at the seam. Below these measured widths, a shorter window wins.
    windows = by_effort[: EFFORTS.index(effort) + 1]
    fitting = [window for window in windows if width >= max(40, (window - bits) ** 2 / bits)]
    program, input_rms = _load(f"{bits}:{max(fitting, default=shortest)}")
    return program, Search(input_rms, SEAM[effort] if fitting else 0)


def shipped_shapes() -> list[str]:
    return [f"{bits}:{window}" for bits, windows in WINDOW_BITS.items() for window in windows]


@cache
def _load(shape: str) -> tuple[Program, float]:
    fields = json.loads(PROGRAMS_FILE.read_text())[shape]
    input_rms = fields.pop("input_rms")
    return Program(**fields | {"alphabet": tuple(fields["alphabet"])}), input_rms
