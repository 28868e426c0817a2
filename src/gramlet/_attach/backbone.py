"""A checkpoint without its tables."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gramlet._assembly import Contents, Link, Output, Step, assemble, copying_all
from gramlet._attach.attached import GUARD_TENSOR, UNLISTED
from gramlet._attach.foreign import foreign_files
from gramlet._attach.mlx import MLX_FORMAT
from gramlet._errors import GramletError
from gramlet._families.discovery import family_of
from gramlet._sources.fingerprint import fingerprint
from gramlet._sources.leaves import stored_names
from gramlet._sources.stores import LocalStore
from gramlet._sources.tensors import Checkpoint, Tensor
from gramlet._transaction import Earlier, Transaction
from gramlet._util.files import Layout, TensorSpec, locked, safetensors_layout


class Backbone:
    """The tensors of a checkpoint other than those of `tables`, file by file."""

    def __init__(self, checkpoint: Checkpoint, tables: Iterable[str], with_foreign: bool = False) -> None:
        self.checkpoint = checkpoint
        left_out = {GUARD_TENSOR, *(name for table in tables for name in table_tensors(checkpoint, table))}
        self.files: dict[str, list[Tensor]] = defaultdict(list)
        # Files that the index does not list, such as a draft head's. Unmodified loaders ignore them.
        self.unlisted: dict[str, list[Tensor]] = defaultdict(list)
        foreign = () if with_foreign else foreign_files(checkpoint)
        for name, file in checkpoint.names.items():
            if name not in left_out and file not in foreign:
                (self.unlisted if file in checkpoint.side_files else self.files)[file].append(
                    checkpoint.tensor(name)
                )

    def _tensors(self, file: str) -> list[Tensor]:
        return self.files[file] if file in self.files else self.unlisted[file]

    def is_whole(self, file: str) -> bool:
        """Whether the file holds only backbone tensors."""
        return len(self._tensors(file)) == len(self.checkpoint.header(file))

    def bytes_in(self, file: str) -> int:
        return sum(tensor.size for tensor in self._tensors(file))

    @property
    def bytes(self) -> int:
        return sum(map(self.bytes_in, self.files))

    @property
    def cut_files(self) -> list[str]:
        """The files that also hold a table."""
        return [file for file in (*self.files, *self.unlisted) if not self.is_whole(file)]

    def index_metadata(self, size: int) -> dict[str, Any]:
        """The index's metadata. It names the unlisted files, so that later jobs know them as gramlet's."""
        return {"total_size": size, **({UNLISTED: sorted(self.unlisted)} if self.unlisted else {})}

    def fingerprint(self) -> str:
        """A digest that is the same for a checkpoint and for its attached form."""
        return fingerprint(tensor for tensors in self.files.values() for tensor in tensors)

    def local_file(self, file: str) -> Path:
        """A local file with the backbone tensors of `file`. A Hub file that also has a table is cut down."""
        from huggingface_hub import cached_assets_path, try_to_load_from_cache

        store = self.checkpoint.store
        if isinstance(store, LocalStore) or self.is_whole(file):
            return store.fetch(file)
        if isinstance(whole := try_to_load_from_cache(store.location, file, revision=store.revision), str):
            return Path(whole)
        contents = hashlib.sha256(repr((file, [t.name for t in self.files[file]])).encode()).hexdigest()
        folder = cached_assets_path("gramlet", store.location, str(store.revision))
        excerpt = folder / f"{contents[:16]}.safetensors"
        if excerpt.exists():  # checked without the lock, which a read-only cache would not allow
            return excerpt
        with locked(folder), Transaction.of_file(excerpt) as transaction:  # the lock waits for another loader
            if not excerpt.exists():
                assemble(
                    Output({excerpt.name: self.share_of(file)}, store.revision), transaction, Earlier(), None
                )
        return excerpt

    def specs(self, file: str) -> dict[str, TensorSpec]:
        """The specs of a file's backbone tensors, for a copy of the file."""
        specs = {}
        for tensor in sorted(self._tensors(file), key=lambda tensor: tensor.offset):
            item_bytes, spare = divmod(tensor.size, max(1, math.prod(tensor.shape)))
            if spare:
                raise GramletError(f"{tensor} has values of less than a byte, and shares {file} with a table")
            specs[tensor.name] = TensorSpec(tensor.dtype, tensor.shape, item_bytes)
        return specs

    def share_of(self, file: str) -> Contents | Link:
        """The file without its tables. The work of writing it is counted in bytes."""
        if self.is_whole(file):
            return Link(self.checkpoint.store, file, self.bytes_in(file))
        is_mlx = any(tensor.metadata.get("format") == MLX_FORMAT for tensor in self._tensors(file))
        layout = safetensors_layout(self.specs(file), {"format": MLX_FORMAT if is_mlx else "pt"})
        return Contents(layout.header, layout.size, self.copying(file, layout))

    def copying(self, file: str, layout: Layout) -> list[Step]:
        spans = ((tensor.offset, tensor.size, layout.offsets[tensor.name]) for tensor in self._tensors(file))
        return copying_all(self.checkpoint.store, file, spans)


def table_tensors(checkpoint: Checkpoint, table: str) -> list[str]:
    """The tensors that hold `table`, in any quantization and under any name: shards, scales and codes."""
    if family := family_of(table):
        return family.tensors(checkpoint, family.local_name(checkpoint, table))
    return stored_names(checkpoint, table)
