from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    def __str__(self) -> str:
        target = ""
        if self.at_most is not None:
            target = f"<= {self.at_most:.4g} {'met' if self.value <= self.at_most else 'MISSED'}"
        if self.at_least is not None:
            target = f">= {self.at_least:.4g} {'met' if self.value >= self.at_least else 'MISSED'}"
        return f"  {self.what:<44}{self.value:>9.4g}  {target:<18}{self.detail}"
