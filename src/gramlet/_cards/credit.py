"""The credit for the model that a folder was made from: its name, its license and its own card."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gramlet._errors import GramletError
from gramlet._hub import is_hub_id
from gramlet._sources.stores import Store, open_store
from gramlet._sources.tensors import Checkpoint

CARD, SOURCE_CARD = "README.md", "SOURCE_README.md"
SIGNATURE = "<!-- Written by gramlet. Delete this line, and gramlet will leave your edits alone. -->"
LEGAL_FILES = ("LICENSE", "LICENCE", "COPYING", "NOTICE", "USE_POLICY")  # prefixes of file names
# A local folder may also hold private files such as license_keys.txt, so only these names count there.
USUAL_NAME = re.compile(
    rf"({'|'.join(LEGAL_FILES)}|(SOURCE_)?README)S?"
    r"([-_. \d]|MODEL|CODE|WEIGHTS|AGREEMENT|THIRD.?PARTY|APACHE|MIT|BSD|LLAMA|GEMMA|QWEN)*"
    r"(\.(TXT|MD|RST|PDF|HTML))?"
)
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag", "library_name")
GGUF_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}
MAX_FILE_BYTES = 10**7


@dataclass(frozen=True)
class Credit:
    model: str | None = None  # its Hub id
    metadata: Mapping[str, str | list[str]] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)  # to keep beside the new card
    adapter_of: str | None = None  # the Hub id of its base model, if it is one of gramlet's adapters


def credit_of(source: Checkpoint) -> Credit:
    credit = Credit() if source.is_lone_file else _credit_in(source.store)
    if not source.gguf:
        return credit
    stated = _texts({key: source.gguf.get(name) for key, name in GGUF_KEYS.items()})
    return replace(credit, metadata={**stated, **credit.metadata})


def credit_by_name(model: str) -> Credit:
    """The credit for a folder or a Hub id. If it cannot be read, the card says to look up the license."""
    try:
        return _credit_in(open_store(model)) if model else Credit()
    except GramletError:  # a trained model must still be saved
        return Credit(model if "/" in model and is_hub_id(model) else None)


def read_credit(files: Iterable[str], fetch: Callable[[str], Path], model: str | None) -> Credit:
    """Read the card and licenses among `files`. `model` is their repository on the Hub, if any."""
    wanted = (file for file in files if is_credit(file) and (model or USUAL_NAME.fullmatch(file.upper())))
    paths = {file: fetch(file) for file in wanted}
    paths = {file: path for file, path in paths.items() if path.is_file()}
    for path in paths.values():
        if path.stat().st_size > MAX_FILE_BYTES:
            raise GramletError(
                f"{path} exceeds the limit of {MAX_FILE_BYTES:,} bytes for a card or a license"
            )
    kept = {file: path.read_bytes() for file, path in paths.items()}
    card = next((file for file in kept if file.lower() == CARD.lower()), None)
    if card is None:
        return Credit(model, {}, kept)
    metadata, text = _metadata(paths[card]), kept.pop(card)
    base, adapter_of = str(metadata.get("base_model", "")) or None, None
    if SIGNATURE.encode() not in text:
        kept[SOURCE_CARD] = text
    elif metadata.get("base_model_relation") == "adapter":
        adapter_of = base
    else:  # gramlet's own card passes its base model on
        model = model or base
    return Credit(model, {key: metadata[key] for key in INHERITED if key in metadata}, kept, adapter_of)


def is_credit(file: str) -> bool:
    name = file.upper()
    return "/" not in file and (name.startswith(LEGAL_FILES) or name in (CARD.upper(), SOURCE_CARD.upper()))


def _credit_in(store: Store) -> Credit:
    return read_credit(store.files, store.fetch, store.location if store.revision else None)


def _metadata(card: Path) -> dict[str, str | list[str]]:
    from huggingface_hub import metadata_load

    try:
        return _texts(metadata_load(card) or {})
    except Exception as error:  # from the decoding, or from any part of the YAML parser
        cause = " ".join(str(error).split())
        warnings.warn(f"cannot read the license from the metadata of {card} ({cause})", stacklevel=2)
        return {}


def _texts(metadata: Mapping[str, object]) -> dict[str, str | list[str]]:
    """Keep only strings and lists of strings. YAML reads "no", the code for Norwegian, as False."""
    lists = {
        key: ["no" if item is False else item for item in value if item is False or isinstance(item, str)]
        for key, value in metadata.items()
        if isinstance(value, list)
    }
    return {
        key: value for key, value in {**metadata, **lists}.items() if value and isinstance(value, str | list)
    }
