"""What the card of each kind of folder says."""

from dataclasses import replace

from gramlet._cards.card import Card, quoted
from gramlet._cards.credit import Credit
from gramlet._pack.cost import USUAL_TYPE
from gramlet._pack.manifest import Fit, Manifest
from gramlet._util.files import format_bytes

HERE = "this/folder"
ANYWHERE = f"Replace `{HERE}` with a local path or the id of this repository."
LOADING = f'model = gramlet.load_model("{HERE}")'
BASE_NOT_INCLUDED = "The base model's weights are not included, and are fetched when you load the adapter."
INSTALLING = "gramlet is a Python package. To install it, run `pip install {}` in a clone of its source."
WITHOUT_TORCH, WITH_TORCH = INSTALLING.format("."), INSTALLING.format('".[models]"')


def pack_card(manifest: Manifest, credit: Credit) -> Card:
    usage = _python(
        f'tables = gramlet.open("{HERE}")',
        "rows = next(iter(tables.values())).lookup([0])",
        f'model = gramlet.load_model("the/source", "{HERE}")  # if the source is a model',
    )
    summary = (
        "This folder holds lookup tables that gramlet has compressed. Each row can be decoded on its own. "
        "It is not a complete model."
    )
    return Card("A gramlet pack", [summary, *_tables(manifest), usage, ANYWHERE], credit, "quantized")


def attached_card(manifest: Manifest, credit: Credit, *, resaved: bool = False) -> Card:
    backbone = "were saved by `save_pretrained`, perhaps after training" if resaved else "are unchanged"
    summary = (
        f"gramlet has compressed this model's lookup tables into `pack/`. Its other weights {backbone}. The "
        "model loads only through gramlet."
    )
    usage = _python(LOADING)
    installing = WITH_TORCH
    if credit.metadata.get("library_name") == "sentence-transformers":
        installing += " The code above also needs the package `sentence-transformers`."
        usage = _python(
            "gramlet.register()",
            f'model = SentenceTransformer("{HERE}")',
            imports="from sentence_transformers import SentenceTransformer\n",
        )
    tools = (
        f"{ANYWHERE} After `gramlet.register()`, transformers' own `from_pretrained` loads the model too. "
        f"To use it in an existing program, start the program with `gramlet run`. {installing}"
    )
    paragraphs = [summary, *_tables(manifest), usage, tools, *_ladder(manifest)]
    return Card(_title(manifest), paragraphs, credit, None if resaved else "quantized", None)


def attached_adapter_card(manifest: Manifest, credit: Credit) -> Card:
    summary = (
        "This is a memory adapter for a language model, and gramlet has compressed its tables into `pack/`. "
        f"{BASE_NOT_INCLUDED}"
    )
    usage = _python(LOADING)
    paragraphs = [summary, *_tables(manifest), usage, f"{ANYWHERE} {WITH_TORCH}", *_ladder(manifest)]
    return Card(_title(manifest), paragraphs, replace(credit, model=credit.adapter_of), "adapter")


def attached_mlx_card(manifest: Manifest, credit: Credit) -> Card:
    summary = (
        "gramlet has compressed this MLX model's lookup tables into `pack/`. Its other weights are "
        "unchanged. To use it, run mlx-vlm through gramlet:"
    )
    usage = f"```sh\ngramlet run mlx_vlm.generate --model {HERE} --prompt Hello\n```"
    needs = f"{ANYWHERE} In your own code, call `gramlet.register()` before `mlx_vlm.load`. {WITHOUT_TORCH}"
    paragraphs = [summary, usage, needs, *_tables(manifest)]
    return Card(_title(manifest), paragraphs, credit, "quantized", None)


def attached_gguf_card(manifest: Manifest, credit: Credit, build: str) -> Card:
    summary = (
        "gramlet has compressed this GGUF model's lookup table into `pack/`. Its other weights are "
        "unchanged. To use it, run llama.cpp through gramlet:"
    )
    usage = "```sh\ngramlet run llama-server -hf OWNER/REPO\n```"
    needs = (
        "Replace `OWNER/REPO` with the id of this repository. For a copy on your disk, pass `-m "
        f"FOLDER/model.gguf` instead of `-hf`. You need llama.cpp {build} or later. {WITHOUT_TORCH}"
    )
    paragraphs = [summary, usage, needs, *_tables(manifest)]
    return Card(_title(manifest), paragraphs, credit, "quantized")


def decompressed_card(manifest: Manifest, credit: Credit) -> Card:
    summary = (
        "This is an ordinary checkpoint, which loads in the same way as its source. gramlet compressed the "
        "tables below and decoded them again, so they have their original size and the pack's error."
    )
    return Card("A model with decoded tables", [summary, *_tables(manifest)], credit, "quantized", None)


def adapter_card(memory: str, parameters: int, credit: Credit, has_base: bool) -> Card:
    summary = f"{memory} memory of {parameters:,} parameters was added to a language model with gramlet. " + (
        "The base model's weights are included." if has_base else BASE_NOT_INCLUDED
    )
    usage = _python(LOADING)
    return Card("A gramlet memory adapter", [summary, usage, f"{ANYWHERE} {WITH_TORCH}"], credit, "adapter")


def trained_card(memory: str, parameters: int, in_tables: int) -> Card:
    summary = (
        f"This language model of {parameters:,} parameters was trained from scratch by `gramlet train`. Its "
        f"memory is {quoted(memory)}, and {in_tables:,} of the parameters are in the memory's tables. "
        "`training.json` has the run's settings and its result."
    )
    usage = _python(
        "gramlet.register()",
        f'generate = pipeline("text-generation", "{HERE}")',
        'print(generate("The", max_new_tokens=20))',
        imports="from transformers import pipeline\n",
    )
    credit = Credit(metadata={"pipeline_tag": "text-generation"})
    return Card("A model trained with gramlet", [summary, usage, f"{ANYWHERE} {WITH_TORCH}"], credit, None)


def _title(manifest: Manifest) -> str:
    return f"{quoted(manifest.source)}, compressed with gramlet"


def _tables(manifest: Manifest) -> list[str]:
    rows = [
        f"| {quoted(t.name)} | {t.rows:,} × {t.width:,} | {format_bytes(t.origin.stored_bytes)} "
        f"| {format_bytes(t.packed_bytes)} | {t.stored_bits:.3g} | {t.error:.4f} "
        f"| {'' if t.worst_error is None else format(t.worst_error, '.3f')} |"
        for t in manifest.tables
    ]
    header = [
        "| table | shape | in the source | in the pack | bits per value | error | worst row |",
        "|---" * 7 + "|",
    ]
    revision = f" at {quoted(manifest.revision)}" if manifest.revision else ""
    origin = f"The tables were read from {quoted(manifest.source)}{revision}."
    meaning = "The error is the relative squared error: 0 is exact, and a table of zeros would give 1."
    return ["\n".join([*header, *rows]), f"{origin} {meaning}", *_cost(manifest.fit)]


def _ladder(manifest: Manifest) -> list[str]:
    advice = (
        "The pack is a ladder, which stores each row in several levels. After `gramlet calibrate`, you can "
        "pass `bits_read` to `load_model` to keep only the first level in RAM."
    )
    return [advice] if any(table.levels > 1 for table in manifest.tables) else []


def _cost(fit: Fit) -> list[str]:
    """The measured loss. A manifest may come from anyone, so its text is quoted."""
    if not (cost := fit.cost):
        return list(map(quoted, fit.notes))
    header = [
        f"| {cost.measure} from the source model, on held-out text | this pack | {USUAL_TYPE} |",
        "|---" * 3 + "|",
    ]
    rows = [f"| {quoted(loss.text)} | {loss.pack:.3g} | {loss.usual or 0:.3g} |" for loss in cost.losses]
    losses = tuple(replace(loss, text=quoted(loss.text)) for loss in cost.losses)
    return ["\n".join([*header, *rows]), replace(cost, losses=losses).verdict(), *map(quoted, fit.notes)]


def _python(*lines: str, imports: str = "") -> str:
    return "\n".join(["```python", "import gramlet", imports, *lines, "```"])
