from dataclasses import dataclass

from gramlet._kernels.gpu import Launch, Tile


@dataclass(frozen=True)
class Sizes:
    """DeepSeek's, but for the rows of the tables that are compared."""

    rows: int = 64_000_000
    full_rows: int = 768_000_000
    tokens: tuple[int, ...] = (1, 64, 512, 8192)
    rows_per_token: int = 48  # over both memory layers
    hidden: int = 5120
    calls: int = 20  # in a graph
    launches: tuple[Launch, ...] = tuple(
        Launch(groups, warps) for groups in (1, 2, 4, 8) for warps in (2, 4, 8)
    )
    heads: int = 24  # of one table
    tiles: tuple[Tile, ...] = (Tile(32, 64, 4), Tile(32, 128, 4), Tile(32, 256, 4), Tile(64, 256, 8))


REHEARSAL = Sizes(
    rows=99,
    full_rows=999,
    tokens=(1, 4),
    rows_per_token=6,
    hidden=8,
    calls=1,
    launches=(Launch(8, 4),),
    heads=2,
    tiles=(Tile(16, 256, 4),),
)
