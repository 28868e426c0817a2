"""How a stock program is to serve a pack."""

from dataclasses import dataclass

from gramlet._arguments import whole_number
from gramlet._errors import GramletError
from gramlet._pack.placement import CPU_PLACEMENTS


@dataclass(frozen=True)
class Options:
    placement: str
    level: int | None

    def __post_init__(self) -> None:
        if self.placement not in CPU_PLACEMENTS:
            raise GramletError(f"placement must be {' or '.join(CPU_PLACEMENTS)}, not {self.placement!r}")
        if self.level is not None:
            whole_number(self.level, "level")
