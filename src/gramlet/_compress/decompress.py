"""`decompress`: a pack back to safetensors or a GGUF, and an attached model back to an ordinary one."""

from pathlib import Path

from gramlet._arguments import Location
from gramlet._compress.assembly import assemble
from gramlet._compress.to_checkpoint import whole_checkpoint
from gramlet._compress.to_gguf import as_gguf
from gramlet._compress.to_safetensors import Decoded, tables_alone, writable
from gramlet._open import open_with_model
from gramlet._progress import Progress
from gramlet._sources.gguf.splits import is_gguf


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
    """Write a pack's tables as the source stored them, for a loader that knows nothing of gramlet.

    Called again after any interruption, it resumes and writes the same bytes.

    Args:
        pack: a folder or a Hub id, of a pack or an attached model.
        out: a .safetensors or .gguf file, or else a folder that gets a file for each table and an index.
            An attached model is written whole: a checkpoint to a folder, and a GGUF to a .gguf file.
        level: how many of a ladder's levels to read; by default, all.
        dtype: of the tables, in place of the source's type and scales. In a GGUF it is Q8_0 by default.
        revision: a branch, tag or commit, for a Hub id.
        overwrite: replace the files that exist, once the new ones are whole.
        progress: called with the rows done and the rows in all; for a GGUF, with its bytes.
    """
    opened, model = open_with_model(pack, threads, 1 if level == 1 else None, revision)
    if is_gguf(target := Path(out)):
        output = as_gguf(opened, model, target.name, dtype, level)
    elif model and not model.gguf and target.suffix.lower() != ".safetensors":
        output = whole_checkpoint(opened, model, target, dtype, level)
    else:
        tables = [Decoded(t, writable(t._entry.origin.tensors, dtype), level) for t in opened.values()]
        output = tables_alone(tables, target)
    assemble(output, target, overwrite, progress)
