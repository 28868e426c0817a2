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
        /,
    ) -> None: ...

class Search:
    def __init__(self, input_rms: float, seam: int, /) -> None: ...

class Means:
    def __init__(self, starts: Sequence[int], values: np.ndarray, /) -> None: ...

class Placement:
    def __init__(self, first_row: int, begin: int, end: int, shard: bool, mapped: bool, /) -> None: ...

class Table:
    def __init__(
        self,
        isa: str,
        codec: Codec,
        means: Means,
        parts: Sequence[np.ndarray],
        placement: Placement,
        /,
    ) -> None: ...
    def lookup(self, ids: int, count: int, wide: bool, output: int, out: int, threads: int, /) -> None: ...
    def prefetch(self, ids: int, count: int, wide: bool, /) -> None: ...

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
