from collections.abc import Sequence

import numpy as np

class ReadFault(Exception): ...

class Codec:
    def __init__(
        self,
        width: int,
        bits: int,
        window_bits: int,
        multiplier: int,
        increment: int,
        alphabet: Sequence[int],
        weights: Sequence[int],
        /,
    ) -> None: ...

class Search:
    def __init__(self, input_rms: float, seam: int, restore_norm: bool, /) -> None: ...

class Means:
    def __init__(self, starts: Sequence[int], values: np.ndarray, /) -> None: ...

class Table:
    def __init__(
        self,
        isa: str,
        codec: Codec,
        means: Means,
        tiers: Sequence[tuple[Sequence[np.ndarray], int, bool]],
        begin: int,
        end: int,
        shard: bool,
        /,
    ) -> None: ...
    def lookup(
        self,
        count: int,
        ids: int,
        wide_ids: bool,
        levels: int,
        wide_levels: bool,
        level: int,
        refining: bool,
        output: int,
        out: int,
        threads: int,
        /,
    ) -> bool: ...
    def prefetch(
        self, count: int, ids: int, wide_ids: bool, levels: int, wide_levels: bool, level: int, /
    ) -> None: ...
    def counts(self, reset: bool, /) -> list[int]: ...

def encode(
    isa: str,
    codec: Codec,
    search: Search,
    means: Means,
    rows: np.ndarray,
    first_row: int,
    records: np.ndarray,
    squares: np.ndarray,
    threads: int,
    /,
) -> None: ...
def supported_isas() -> list[str]: ...
