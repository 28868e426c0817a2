"""A checkpoint less its tables."""

import hashlib
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from gramlet._attach.attached import GUARD_TENSOR
from gramlet._errors import GramletError
from gramlet._families.discovery import family_of
from gramlet._files import (
    TensorSpec,
    explain_full_disk,
    locked,
    replacing,
    require_space,
    safetensors_layout,
    sync,
)
from gramlet._sources.fingerprint import fingerprint
from gramlet._sources.leaves import stored_names
from gramlet._sources.stores import LocalStore, copy_spans
from gramlet._sources.tensors import Checkpoint, Tensor


class Backbone:
    """The tensors of a checkpoint other than those of `tables`, file by file."""

    def __init__(self, checkpoint: Checkpoint, tables: Iterable[str]) -> None:
        self.checkpoint = checkpoint
        left_out = {GUARD_TENSOR, *(name for table in tables for name in table_tensors(checkpoint, table))}
        self.files: dict[str, list[Tensor]] = defaultdict(list)
        beside: dict[str, str] = {}  # a tensor of each side file that holds more than tables
        for name, file in checkpoint.names.items():
            if name in left_out:
                continue
            if file in checkpoint.side_files:
                beside.setdefault(file, name)
            else:
                self.files[file].append(checkpoint.tensor(name))
        for file, name in beside.items():
            warnings.warn(
                f"{file} is not in the index of {checkpoint}, so {name} and its other tensors are left out "
                "of the model, as stock loaders leave them. To keep them, add them to the index",
                stacklevel=1,
            )

    def is_whole(self, file: str) -> bool:
        """Whether the file holds nothing else."""
        return len(self.files[file]) == len(self.checkpoint.header(file))

    def bytes_in(self, file: str) -> int:
        return sum(tensor.size for tensor in self.files[file])

    @property
    def bytes(self) -> int:
        return sum(map(self.bytes_in, self.files))

    @property
    def bytes_to_copy(self) -> int:
        return sum(self.bytes_in(file) for file in self.files if not self.is_whole(file))

    def fingerprint(self) -> str:
        """The same for a checkpoint and for its attached form."""
        return fingerprint(tensor for tensors in self.files.values() for tensor in tensors)

    def local_file(self, file: str) -> Path:
        """One with this share of the backbone. Of a Hub file that has a table too, an excerpt."""
        from huggingface_hub import cached_assets_path, try_to_load_from_cache

        store = self.checkpoint.store
        if isinstance(store, LocalStore) or self.is_whole(file):
            return store.fetch(file)
        if isinstance(whole := try_to_load_from_cache(store.location, file, revision=store.revision), str):
            return Path(whole)
        contents = hashlib.sha256(repr((file, [t.name for t in self.files[file]])).encode()).hexdigest()
        folder = cached_assets_path("gramlet", store.location, str(store.revision))
        excerpt = folder / f"{contents[:16]}.safetensors"
        if excerpt.exists():  # without the lock, which a read-only cache would refuse
            return excerpt
        with explain_full_disk(folder, "free some space, or point HF_HOME at another disk"), locked(folder):
            if not excerpt.exists():
                require_space(folder, self.bytes_in(file))
                with replacing(excerpt) as draft:
                    self.extract(file, draft)
        return excerpt

    def specs(self, file: str) -> dict[str, TensorSpec]:
        """Of a file's share of the backbone, for a copy of it."""
        specs = {}
        for tensor in self.files[file]:
            item_bytes, spare = divmod(tensor.size, max(1, math.prod(tensor.shape)))
            if spare:
                raise GramletError(f"{tensor} has values of less than a byte, and shares {file} with a table")
            specs[tensor.name] = TensorSpec(tensor.dtype, tensor.shape, item_bytes)
        return specs

    def extract(self, file: str, target: Path, advance: Callable[[int], object] = lambda count: None) -> None:
        """Copy a file's share of the backbone by byte range, so that the table beside it is never read."""
        layout = safetensors_layout(self.specs(file), {"format": "pt"})
        target.write_bytes(layout.header)
        tensors = sorted(self.files[file], key=lambda tensor: layout.offsets[tensor.name])
        with target.open("ab") as stream:
            for data in copy_spans(self.checkpoint.store, file, ((t.offset, t.size) for t in tensors)):
                advance(stream.write(data))
        sync(target)


def table_tensors(checkpoint: Checkpoint, table: str) -> list[str]:
    """The tensors that hold `table` in any quantisation, and under any name: shards, scales and codes."""
    if family := family_of(table):
        return family.tensors(checkpoint, family.local_name(checkpoint, table))
    return stored_names(checkpoint, table)
