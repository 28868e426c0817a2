"""A card as a file: the Hub's metadata, what was done, how to load the result, and the credit."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gramlet._cards.credit import CARD, SIGNATURE, SOURCE_CARD, Credit, is_credit
from gramlet._transaction import Transaction, listing

LISTED = "<!-- Digests of the files that came with it: "


@dataclass(frozen=True)
class Card:
    title: str
    paragraphs: list[str]  # Markdown, in which all text from a checkpoint is `quoted`
    credit: Credit
    relation: Literal["quantized", "adapter"] | None  # to the source model, in the Hub's words
    library: str | None = "gramlet"  # None keeps the source's

    def files(self, folder: Path) -> dict[str, bytes]:
        """The files to write in `folder`. A card or license that someone else wrote or edited is kept."""
        ours = card_files(folder)
        files = {
            file: data
            for file, data in self.credit.files.items()
            if file in ours or not (folder / file).exists()
        }
        if CARD in ours or not (folder / CARD).exists():
            listed = " ".join(map(_digest, files.values()))
            files[CARD] = f"{self._text()}\n{LISTED}{listed} -->\n".encode()
        return files

    def write(self, transaction: Transaction) -> None:
        for file, data in self.files(transaction.folder).items():
            (transaction.draft / file).write_bytes(data)

    def _text(self) -> str:
        from huggingface_hub import CardData

        metadata = {**self.credit.metadata, "tags": ["gramlet"]}
        if self.library:
            metadata["library_name"] = self.library
        if self.credit.model:
            metadata["base_model"] = self.credit.model
            metadata |= {"base_model_relation": self.relation} if self.relation else {}
        front = f"---\n{CardData(**dict(sorted(metadata.items()))).to_yaml()}\n---"  # type: ignore[arg-type]
        return "\n\n".join([front, SIGNATURE, f"# {self.title}", *self.paragraphs, *self._credit()]) + "\n"

    def _credit(self) -> list[str]:
        credit, sentences = self.credit, []
        if credit.model:
            sentences.append(f"It was made from {quoted(credit.model)} on the Hugging Face Hub.")
        legal = [quoted(file) for file in credit.files if file != SOURCE_CARD]
        if stated := credit.metadata.get("license_name") or credit.metadata.get("license"):
            names = ", ".join(map(quoted, [stated] if isinstance(stated, str) else stated))
            sentences.append(f"The source's license is {names}.")
        elif self.relation and not legal:
            sentences.append(
                "gramlet found no license for the source. If someone else made it, look up its license "
                "before you share this folder."
            )
        if legal:
            sentences.append(f"The terms are in {', '.join(legal)}.")
        if SOURCE_CARD in credit.files:
            sentences.append(f"[The source's own card]({SOURCE_CARD}) credits its authors and its data.")
        return ["## Source and license", " ".join(sentences)] if sentences else []


def card_files(folder: Path) -> list[str]:
    """A card that gramlet wrote, and those of the files beside it that are still as it wrote them."""
    text = (folder / CARD).read_text("utf-8", "replace") if (folder / CARD).is_file() else ""
    if SIGNATURE not in text:
        return []
    beside = [
        file for file in listing(folder) if is_credit(file) and file != CARD and (folder / file).is_file()
    ]
    if LISTED not in text:  # an earlier release wrote the card
        return [CARD, *(file for file in beside if file in text)]
    return [CARD, *(file for file in beside if _digest((folder / file).read_bytes()) in text)]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def quoted(text: object) -> str:
    """A code span on one line, so that no name becomes a link, HTML or another cell of a table."""
    line = " ".join(str(text).split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"`{line}`" if fence == "`" else f"{fence} {line} {fence}"
