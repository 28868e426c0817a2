"""A card as a file: the Hub's metadata, what was done, how to load the result, and the credit."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gramlet._cards.credit import CARD, SIGNATURE, SOURCE_CARD, Credit


@dataclass(frozen=True)
class Card:
    title: str
    paragraphs: list[str]  # Markdown, in which all that came from a checkpoint is `quoted`
    credit: Credit
    relation: Literal["quantized", "adapter"] | None  # to the credited model, in the Hub's words
    library: str | None = "gramlet"  # None keeps the source's

    def write(self, folder: Path) -> None:
        """A card of ours is replaced, with the files that came with it. Anyone else's stay."""
        is_ours = (folder / CARD).exists() and SIGNATURE.encode() in (folder / CARD).read_bytes()
        if is_ours and SOURCE_CARD not in self.credit.files:
            (folder / SOURCE_CARD).unlink(missing_ok=True)
        for file, contents in {CARD: self._text().encode(), **self.credit.files}.items():
            if is_ours or not (folder / file).exists():
                (folder / file).write_bytes(contents)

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
            sentences.append(f"Made from {quoted(credit.model)} on the Hugging Face Hub.")
        if licence := credit.metadata.get("license_name") or credit.metadata.get("license"):
            names = ", ".join(map(quoted, [licence] if isinstance(licence, str) else licence))
            sentences.append(f"The source's licence is {names}.")
        elif self.relation:
            sentences.append("The source's card names no licence: look it up before you share this.")
        if legal := [quoted(file) for file in credit.files if file != SOURCE_CARD]:
            sentences.append(f"Its terms are in {', '.join(legal)}.")
        if SOURCE_CARD in credit.files:
            sentences.append(f"[Its own card]({SOURCE_CARD}) credits its authors and its data.")
        return ["## Source and licence", " ".join(sentences)] if sentences else []


def quoted(text: object) -> str:
    """A code span on one line, so that no name becomes a link, HTML or another cell of a table."""
    line = " ".join(str(text).split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"`{line}`" if fence == "`" else f"{fence} {line} {fence}"
