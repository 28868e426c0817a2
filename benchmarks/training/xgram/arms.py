"""The sizes of the study, and the models that it trains."""

from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from benchmarks.training.xgram.baselines import Mort, Retoken, TokenTableDecoder, convolved_engram
from gramlet._decoder.decoder import Decoder
from gramlet._families.xgram.config import XGramConfig
from gramlet._training.settings import Settings

SEEDS = (0, 1, 2)
SHARED = {"vocab_size": 8192, "attention_heads": 4, "key_value_heads": 2, "streams": 1, "context": 128}


@dataclass(frozen=True)
class Size:
    settings: Settings
    tokens: int  # per run, at most; never more than one pass


SIZES = {
    "small": Size(Settings(hidden_size=64, layers=3, **SHARED), 1_000_000),
    "full": Size(Settings(hidden_size=128, layers=4, **SHARED), 2_100_000),
}


@dataclass(frozen=True)
class Arm:
    method: str  # whose tuned rates it uses
    xgram: XGramConfig | None = None
    table_ratio: float = 0.5  # of the X-GRAM whose table parameters an Engram doubles
    token_share: float = 1.0


def xgram(preset: str = "1x", **changes: object) -> Arm:
    return Arm("xgram", XGramConfig(preset, **changes))


# Each method has an arm of its own name, on which it is tuned.
ARMS = {
    "none": Arm("none"),
    "xgram": xgram(),
    "engram": Arm("engram"),
    "token-table": Arm("token-table", XGramConfig(views={"h": [0]}, hashing=False, depth_scale=False)),
    "retoken": Arm("retoken"),
    "mort": Arm("mort"),
    "xgram-57%-of-tokens": replace(xgram(), token_share=0.57),
    "xgram-2x": xgram("2x"),
    "xgram-4x": xgram("4x"),
    # A prime number of rows: with 4,096, tokens that lie 4,096 apart would share both of theirs.
    "xgram-uniform-hash": xgram(vip_tokens=0, buckets=1, table_ratio=4093 / 8192),
    # Without the normalised path its rows have another scale, so it is tuned apart.
    "xgram-no-convolution": Arm("xgram-no-convolution", XGramConfig(views={"v": [0, 0]})),
    "xgram-flat-injection": xgram(views={"h": [3]}, depth_scale=False),
    "xgram-half-size": xgram(table_ratio=0.25),
    "xgram-double-size": xgram(table_ratio=1),
    "engram-half-size": Arm("engram", table_ratio=0.25),
    "engram-double-size": Arm("engram", table_ratio=1),
}
EXAMINED = ("xgram", "xgram-uniform-hash", "xgram-no-convolution", "xgram-4x", "engram", "engram-double-size")
METHODS = list(dict.fromkeys(arm.method for arm in ARMS.values()))


def build(arm: Arm, settings: Settings, tokenizer: Tokenizer, eos: int) -> Decoder:
    if arm.xgram:
        return Decoder(replace(settings, xgram=arm.xgram).config("xgram", tokenizer, eos), tokenizer)
    if arm.method == "engram":
        # In every block, orders 2 and 3 with two heads each: as wide as X-GRAM 1x, on twice its rows.
        shaped = replace(
            settings,
            memory_layers=tuple(range(settings.layers)),
            max_order=3,
            heads_per_order=2,
            row_width=settings.hidden_size // 4,
            rows_per_head=int(2 * arm.table_ratio * settings.vocab_size),
        )
        return convolved_engram(shaped.config("engram", tokenizer, eos), tokenizer)
    config = settings.config("none", tokenizer, eos)
    if arm.method == "none":
        return Decoder(config, tokenizer)
    return TokenTableDecoder(config, tokenizer, {"retoken": Retoken, "mort": Mort}[arm.method])
