"""`shrink`: compress, then attach."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gramlet._assembly import assemble, can_link
from gramlet._attach.attach import attached_model, report_files
from gramlet._attach.attached import attached_tables
from gramlet._attach.backbone import Backbone
from gramlet._attach.earlier import earlier_attached
from gramlet._attach.gguf import check_same_tables, gguf_backbone_bytes, servable_tables
from gramlet._attach.mlx import is_for_mlx, mlx_fault
from gramlet._attach.opening import inspect
from gramlet._codecs.catalogue import Format
from gramlet._compress.compress import compress, record_bytes, source_tables
from gramlet._errors import OVERWRITE, GramletError
from gramlet._llama.program import server_fault
from gramlet._pack.manifest import PACK_FOLDER
from gramlet._sources.models import require_config
from gramlet._sources.tensors import Checkpoint
from gramlet._text.texts import TextSource, open_texts
from gramlet._transaction import Earlier, Transaction, visible_files
from gramlet._util.arguments import Location, path_of, refuse_unused
from gramlet._util.files import bytes_held, require_space
from gramlet._util.progress import Progress


def shrink(
    model: Location,
    out: Location,
    *,
    bits: float | None = None,
    max_kl: float | None = None,
    ladder: int | None = None,
    signs: bool = False,
    effort: str = "default",
    basis: bool | None = None,
    for_model: bool = False,
    text: TextSource | None = None,
    text_field: str | None = None,
    exact_rows: int | None = None,
    tensor: str | Sequence[str] | None = None,
    table_from: Location | None = None,
    trust_pack: bool = False,
    threads: int | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Compress the tables of `model`, write the smaller model to the folder `out`, and return that folder.

    This does the work of `compress` and then `attach`. If the call is interrupted, repeat it to resume.
    `inspect(out)` reports the errors of the tables, and the KL divergence if it was measured. The arguments
    that are not listed here are the same as for `compress`.

    Args:
        model: A checkpoint folder, a GGUF or a Hub id. To choose a GGUF on the Hub, write OWNER/REPO:QUANT,
            as for llama.cpp's `-hf`. A table on the Hub is encoded while it downloads, and is never stored.
        out: The folder to write the smaller model to.
        table_from: A more precise checkpoint of the same model, to take the tables from.
        trust_pack: Whether to accept `table_from` when gramlet cannot compare it with the model's own table,
            because that is missing or unreadable.
        revision: The branch, tag or commit of `model` to read from the Hub.
        overwrite: Whether to replace the attached model in `out`, once the new one is complete.
        progress: A function that is called with the work done and the total, first in rows and then in bytes
            of the backbone.
    """
    source, texts = Checkpoint(model, revision), open_texts(text, text_field)
    _require_attachable(source)
    origin = source if table_from is None else Checkpoint(table_from)
    refuse_unused("without table_from", trust_pack=trust_pack and table_from is None)
    options: dict[str, Any] = {
        "bits": bits,
        "max_kl": max_kl,
        "ladder": ladder,
        "signs": signs,
        "effort": effort,
    }
    options |= {"basis": basis, "for_model": for_model, "exact_rows": exact_rows, "tensor": tensor}
    job = dict(options), source.versions(), origin.versions(), [(own.field, own.digest()) for own in texts]
    inputs = [*source.paths, *origin.paths, *(file for own in texts for file in own.files)]
    with Transaction(path_of(out), inputs=inputs) as transaction:
        if transaction.is_done(job) and not overwrite:
            return Path(out)
        earlier = Earlier([name for own in earlier_attached(transaction.folder) for name in own])
        transaction.check((), earlier)
        if earlier.outdated and not overwrite:
            raise GramletError(f"{out} already holds an attached model: {OVERWRITE} to replace it")
        if not earlier.outdated and (others := visible_files(transaction.folder)):
            raise GramletError(f"{out} already holds {others[0]}: name a new or empty folder")

        transaction.is_resumable = (transaction.scratch / PACK_FOLDER).exists()
        _look_ahead(
            source, origin, tensor, Format(bits, ladder, signs, effort, basis), trust_pack, transaction
        )
        work = transaction.scratch / PACK_FOLDER
        options |= {"text": texts or None, "threads": threads, "overwrite": overwrite, "progress": progress}
        try:
            pack = compress(str(origin), work, revision=origin.store.revision, **options)
        finally:
            transaction.is_resumable = work.exists()
        output = attached_model(source, pack, transaction.folder, trust_pack)
        assemble(output, transaction, earlier, progress, job)
    report_files(source, output)
    return Path(out)


def sizes(model: Location) -> tuple[int, int]:
    """The bytes of an attached model's weights: with its original tables, and with its pack."""
    source, pack = Checkpoint(model), inspect(model)
    backbone = gguf_backbone_bytes(source) if source.gguf else Backbone(source, ()).bytes
    return backbone + pack["source_bytes"], backbone + pack["bytes"]


def _look_ahead(
    source: Checkpoint,
    origin: Checkpoint,
    tensor: str | Sequence[str] | None,
    wanted: Format,
    trust_pack: bool,
    transaction: Transaction,
) -> None:
    """Check for problems that would otherwise appear only after hours of work."""
    matrices, folder = source_tables(origin, tensor), transaction.folder
    if source.gguf:
        if origin is not source:
            check_same_tables(source, origin, matrices, trust_pack)
        if fault := server_fault(source):
            warnings.warn(f"this machine cannot serve the result yet, since {fault}", stacklevel=3)
        backbone = gguf_backbone_bytes(source, folder)
    else:
        names = [matrix.name for matrix in matrices]
        if is_for_mlx(source) and (fault := mlx_fault(names)):
            warnings.warn(f"MLX will not load the result, since {fault}", stacklevel=3)
        rest = Backbone(source, names)
        copied = (
            file for file in rest.files if not (rest.is_whole(file) and can_link(source.store, file, folder))
        )
        backbone = sum(map(rest.bytes_in, copied))
    # A token embedding's bits are not chosen yet, so this is a lower bound.
    needed = backbone + sum(record_bytes(matrix, wanted) for matrix in matrices)
    require_space(folder, needed - bytes_held(transaction.scratch))


def _require_attachable(source: Checkpoint) -> None:
    """Raise before the long work if the source cannot be attached."""
    if source.gguf:
        servable_tables(source)
    elif attached_tables(require_config(source)):
        raise GramletError(
            f"{source} is attached already, so it has no original tables: shrink the original model"
        )
