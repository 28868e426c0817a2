"""The settings of an X-GRAM memory."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from gramlet._errors import GramletError
from gramlet._util.arguments import MAX_LAYERS, whole_number, whole_numbers

SITES = ("h", "q", "k", "qk", "v", "o")


class Preset(NamedTuple):
    views: dict[str, tuple[int, ...]]
    table_ratio: float = 0.5
    aliases: int = 3
    hashing: bool = True
    vip_tokens: int = 200
    buckets: int = 32


PRESETS = {
    "small": Preset({"h": (3,)}, table_ratio=0.05, aliases=0),  # for adapters; the others are the paper's
    "1x": Preset({"v": (3, 5)}),
    "2x": Preset({"h": (3,), "v": (3, 5)}),
    "4x": Preset({"h": (3, 5, 7), "v": (3, 5)}),
}
PRESET_SETTINGS = Preset._fields[1:]
UNSET: Any = None
MAX_KERNEL, MAX_VIEWS = 64, 64
# name: (minimum, maximum)
COUNTS = {"vip_tokens": (0, 2**22), "aliases": (0, 15), "buckets": (1, 2**16)}
FRACTIONS = {"table_ratio": 16, "alias_decay": 1, "smoothing": 8}  # maximums; each value must be above 0


@dataclass(frozen=True)
class XGramConfig:
    """The settings of an X-GRAM memory: where it enters the model, and how tokens share its rows.

    Attributes:
        preset: "1x", "2x" or "4x" from the X-GRAM paper, or "small", which is sized for an adapter. The
            default is "small" in `add_memory`, and "1x" elsewhere. The preset supplies the settings that you
            leave out.
        table_ratio: The number of rows per table, as a fraction of the vocabulary size.
        views: The kernel size of each view at each site, as in {"v": [3, 5]}. A view is a table followed by a
            convolution, and size 0 means no convolution. The sites are h (the residual stream), q, k, qk (one
            signal for both), v and o.
        layers: The blocks that get memory, counted from 0. By default, all blocks do.
        depth_scale: Whether to multiply the signal in block l by sqrt(l + 1).
        hashing: Whether tokens share rows. If False, each token has its own row, and `table_ratio` and the
            settings below do not apply. By default they share rows, unless the vocabulary is too small for
            the preset.
        vip_tokens: The number of most frequent tokens that never share a row. The default is 200.
        aliases: The maximum number of extra rows per token.
        alias_decay: The factor by which the weight decreases from one extra row to the next.
        buckets: The number of frequency buckets for the remaining tokens. The default is 32, or a few more
            if the hash would work badly with 32.
        smoothing: The exponent that balances the buckets. Each bucket has the same sum of `count **
            smoothing`.
    """

    preset: str = UNSET
    _: KW_ONLY
    table_ratio: float = UNSET
    views: Mapping[str, Sequence[int]] | None = None
    layers: Sequence[int] | None = None
    depth_scale: bool = True
    hashing: bool = UNSET
    vip_tokens: int = UNSET
    aliases: int = UNSET
    alias_decay: float = 0.8
    buckets: int = UNSET
    smoothing: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "_as_given", dict(vars(self)))
        if self.preset is UNSET:
            object.__setattr__(self, "preset", "1x")
        if not isinstance(self.preset, str) or self.preset not in PRESETS:
            raise GramletError(f"unknown X-GRAM preset {self.preset!r}: choose from {', '.join(PRESETS)}")
        for name in PRESET_SETTINGS:
            if getattr(self, name) is UNSET:
                object.__setattr__(self, name, getattr(PRESETS[self.preset], name))
        for name, (least, most) in COUNTS.items():
            whole_number(getattr(self, name), f"X-GRAM's {name}", least, most)
        for name, most in FRACTIONS.items():
            value = getattr(self, name)
            fits = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= most
            self._require(fits, name, f"a number above 0 and at most {most}")
        for name in ("depth_scale", "hashing"):
            self._require(type(getattr(self, name)) is bool, name, "true or false")
        if self.layers is not None:
            object.__setattr__(self, "layers", whole_numbers(self.layers, "X-GRAM's layers", most=MAX_LAYERS))
        if self.views is not None:
            self._require(isinstance(self.views, Mapping) and bool(self.views), "views", "like {'v': [3, 5]}")
            for site, kernels in self.views.items():
                if site not in SITES:
                    raise GramletError(f"unknown X-GRAM site {site!r}: the sites are {', '.join(SITES)}")
                sizes = whole_numbers(kernels, "the kernel sizes in X-GRAM's views", most=MAX_KERNEL)
                self._require(len(sizes) <= MAX_VIEWS, "views", f"lists of up to {MAX_VIEWS} kernel sizes")
            object.__setattr__(self, "views", {site: tuple(kernels) for site, kernels in self.views.items()})

    def for_adapter(self) -> "XGramConfig":
        small: dict[str, Any] = _as_given(self) | {"preset": "small"}
        return self if is_given(self, "preset") else XGramConfig(**small)

    def _require(self, fits: bool, name: str, needed: str) -> None:
        if not fits:
            raise GramletError(f"X-GRAM's {name} must be {needed}, not {getattr(self, name)!r}")


def is_given(config: XGramConfig, name: str) -> bool:
    """Whether the caller or a checkpoint gave this setting, so that gramlet must not adjust it."""
    return _as_given(config)[name] is not UNSET


def _as_given(config: XGramConfig) -> dict[str, Any]:
    return dict(vars(config).get("_as_given", vars(config)))  # an older pickle has no such record


def parse_config(values: object) -> XGramConfig:
    """Parse the settings from a settings file or a config.json."""
    if isinstance(values, XGramConfig):
        return values
    if not isinstance(values, Mapping):
        raise GramletError(
            f"X-GRAM's settings must be an XGramConfig or a mapping of its fields, not {values!r}"
        )
    known = [field.name for field in dataclasses.fields(XGramConfig)]
    if unknown := [name for name in values if name not in known]:
        raise GramletError(f"unknown X-GRAM setting {unknown[0]!r}: the settings are {', '.join(known)}")
    return XGramConfig(**values)


def spelled_out(config: XGramConfig, blocks: int) -> dict[str, Any]:
    """The settings as JSON. Views and layers are explicit, so a checkpoint does not depend on a preset."""
    layers = sorted(set(range(blocks) if config.layers is None else config.layers))
    if layers[-1] >= blocks:
        raise GramletError(f"cannot add a memory to block {layers[-1]}: the blocks are 0 to {blocks - 1}")
    views = config.views or PRESETS[config.preset].views
    return dataclasses.asdict(config) | {
        "views": {s: list(views[s]) for s in SITES if s in views},
        "layers": layers,
    }
