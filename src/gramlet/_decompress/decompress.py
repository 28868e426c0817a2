"""Convert a pack back to safetensors or a GGUF, and an attached model back to an ordinary one."""

import os
from pathlib import Path

from gramlet._assembly import assemble
from gramlet._attach.earlier import earlier_decoded, holds_weights, is_decoded
from gramlet._attach.opening import open_with_model
from gramlet._decompress.to_checkpoint import whole_checkpoint
from gramlet._decompress.to_gguf import as_gguf
from gramlet._decompress.to_safetensors import Decoded, tables_alone, writable
from gramlet._errors import OVERWRITE, GramletError
from gramlet._sources.gguf.splits import is_gguf
from gramlet._sources.index import UNSHARDED
from gramlet._transaction import Earlier, Transaction
from gramlet._util.arguments import Location, path_of
from gramlet._util.progress import Progress

OTHER_FORMATS = (
    ".npy",
    ".npz",
    ".pt",
    ".pth",
    ".bin",
    ".ckpt",
    ".onnx",
    ".h5",
    ".pkl",
    ".json",
    ".csv",
    ".txt",
    ".safetensor",
    ".zip",
)


def decompress(
    pack: Location,
    out: Location,
    *,
    level: int | None = None,
    dtype: str | None = None,
    threads: int | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a pack's tables in their original format, so that they load without gramlet.

    If the call is interrupted, repeat it to resume; the result has the same bytes.

    Args:
        pack: The folder or Hub id of a pack or an attached model.
        out: A .safetensors file, a .gguf file, or a folder. A folder gets one file per table and an index. To
            convert an entire attached model, give a folder for a checkpoint, or a .gguf file for a GGUF.
        level: The number of ladder levels to read. The default is all of them.
        dtype: The type to write the tables in, such as "BF16". The default is the original type with its
            scales, or Q8_0 in a GGUF.
        threads: The number of threads to use. The default is one per core.
        revision: The branch, tag or commit to read from the Hub.
        overwrite: Whether to replace an earlier result of `decompress`, once the new files are complete.
        progress: A function that is called with the number of rows done and the total. For a GGUF, it counts
            bytes.
    """
    target = path_of(out)
    is_file = is_gguf(target) or target.suffix.lower() == ".safetensors"
    if not is_file and not target.exists() and target.suffix.lower() in OTHER_FORMATS:
        raise GramletError(
            f"cannot write {target.suffix} files: name a .safetensors file, a .gguf file or a folder"
        )
    opened, model = open_with_model(pack, threads, 1 if level == 1 else None, revision)
    if is_gguf(target):
        output = as_gguf(opened, model, target.name, dtype, level)
    elif model and not model.gguf and not is_file:
        output = whole_checkpoint(opened, model, target, dtype, level)
    else:
        tables = [Decoded(t, writable(t.entry.origin.tensors, dtype), level) for t in opened.values()]
        output = tables_alone(tables, target)

    inputs = [opened.path, *opened.path.iterdir(), *(model.paths if model else ())]
    if (
        is_file
        and model
        and target.parent.resolve() == opened.path.parent.resolve()
        and target.name == UNSHARDED
    ):
        raise GramletError(f"{target} would hide the weights of the model in that folder: name another file")
    with (
        Transaction.of_file(target, inputs) if is_file else Transaction(target, inputs=inputs) as transaction
    ):
        if overwrite or not transaction.is_done(output.job()):
            earlier = _earlier_file(target) if is_file else earlier_decoded(target)
            transaction.check(output.files, earlier)
            if earlier.outdated and not overwrite:
                raise GramletError(f"{target} exists: {OVERWRITE} to replace it")
            assemble(output, transaction, earlier, progress)


def _earlier_file(path: Path) -> Earlier:
    """The earlier result at `path`. Other weights are never replaced, since they may be the originals."""
    return Earlier(
        [path.name] if os.path.lexists(path) and (is_decoded(path) or not holds_weights(path)) else []
    )
