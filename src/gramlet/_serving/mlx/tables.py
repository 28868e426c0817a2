"""A pack's tables in the place of mlx-vlm's embeddings. Rows are decoded on the CPU."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from gramlet._pack.table import Table
from gramlet._serving.mlx.attached import MARK, AttachedFolder
from gramlet._serving.mlx.seams import MLX_VLM, TOKEN_EMBEDDING
from gramlet._util.dtypes import dtype_of


class PackedRows:
    """This is not an `nn.Module`, so that code which loads, quantizes or trains parameters ignores it."""

    def __init__(self, table: Table, level: int | None, language_model: Any) -> None:
        self.table, self.level, self._language_model = table, level, language_model

    def __call__(self, ids: mx.array) -> mx.array:
        """[...] -> [..., width], in the type of the model's activations. It waits for the ids."""
        # Loading, quantizing and casting all change that type. This lookup is never evaluated.
        dtype = self._language_model[TOKEN_EMBEDDING](mx.array([0])).dtype
        return read_rows(self.table, ids, dtype, self.level)


def read_rows(table: Table, ids: mx.array, dtype: mx.Dtype, level: int | None = None) -> mx.array:
    shape = *ids.shape, table.width
    if dtype == mx.bfloat16:  # NumPy can pass this type only as bits
        rows = table.lookup(np.asarray(ids), np.empty(shape, dtype_of("BF16")), level=level)
        return mx.array(rows.view(np.uint16)).view(dtype)
    return mx.array(table.lookup(np.asarray(ids), level=level)).astype(dtype)


def replace_tables(model: Any, folder: AttachedFolder) -> Any:
    """Replace the tables of a new model. Its weights are lazy, so the originals were never allocated."""
    modules = dict(model.named_modules())
    for name in folder.pack:
        path = folder.module_of(name, list(modules))
        shards = [weight.shape for _, weight in tree_flatten(modules[path].parameters())]
        if not shards or any(shape[1:] != shards[0][-1:] for shape in shards):
            MLX_VLM.refuse(f"{path} is not an embedding")
        table = folder.place(name, (sum(rows for rows, _ in shards), shards[0][1]))
        owner, _, leaf = path.rpartition(".")
        setattr(modules[owner], leaf, PackedRows(table, folder.options.level, _language_model(modules, path)))
    setattr(model, MARK, folder)
    return model


def _language_model(modules: dict[str, Any], path: str) -> Any:
    """The nearest module above `path` that has the token embedding."""
    above = path
    while above:
        above = above.rpartition(".")[0]
        if TOKEN_EMBEDDING in modules.get(above, ()):
            return modules[above]
    MLX_VLM.refuse(f"no module above {path} has {TOKEN_EMBEDDING}")
