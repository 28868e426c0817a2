"""An attached checkpoint, prepared for mlx-vlm. This module does not import MLX."""

from pathlib import Path

from gramlet._attach.attached import attached_pack
from gramlet._attach.backbone import Backbone
from gramlet._attach.matching import hash_fault, shape_fault
from gramlet._attach.mlx import mlx_fault
from gramlet._errors import GramletError
from gramlet._families.discovery import family_of
from gramlet._pack.buffers import require_level
from gramlet._pack.pack import Pack
from gramlet._pack.placement import CPU_PLACEMENTS
from gramlet._pack.table import Table
from gramlet._serving.mlx.seams import MLX_VLM
from gramlet._serving.options import Options
from gramlet._sources.models import open_model

MARK = "_gramlet_folder"  # the attribute of a model that holds its AttachedFolder


def check_options(options: Options) -> None:
    if options.bits_read:
        raise GramletError("mlx-vlm does not support a budget: pass level instead of bits_read")
    if options.placement not in (None, *CPU_PLACEMENTS):
        raise GramletError(
            f"mlx-vlm reads a pack on the CPU, so its placement is disk or ram, not {options.placement}"
        )


class AttachedFolder:
    """Opening it runs every check that needs no model, and reads no rows."""

    def __init__(self, path: Path, options: Options) -> None:
        check_options(options)
        self.path, self.options, self._checkpoint = path.absolute(), options, open_model(path.absolute())
        self.pack = attached_pack(self._checkpoint, level=options.stored_level)
        if fault := mlx_fault(self.pack):
            raise GramletError(f"{path} cannot be loaded: {fault}")
        require_level(options.level, self.pack.manifest.tables)
        Backbone(self._checkpoint, self.pack)  # mlx-vlm would ignore a missing file

    def __deepcopy__(self, memo: dict[int, object]) -> "AttachedFolder":
        return self

    def whole_pack(self) -> Pack:
        """The pack with all of its levels, even if only the first is served."""
        return attached_pack(self._checkpoint)

    def module_of(self, name: str, modules: list[str]) -> str:
        """Find a table among `modules`. mlx-vlm has its own prefixes, so they are matched by their number."""
        family = family_of(name)
        alike = [path for path in modules if family and family.table.fullmatch(f"{path}.weight")]
        found = [path for path in alike if family and family.number(f"{path}.weight") == family.number(name)]
        if len(found) != 1:
            MLX_VLM.refuse(
                f"the model that it builds for {self.path} does not have exactly one module for {name}"
            )
        return found[0]

    def place(self, name: str, shape: tuple[int, int]) -> Table:
        """Load the table that mlx-vlm would have allocated with `shape`."""
        table, family = self.pack[name], family_of(name)
        match = family.table.fullmatch(name) if family else None
        hashed = family.describe(self._checkpoint, match, table.width).hash if family and match else None
        if hashed and table.rows == sum(hashed.head_sizes):  # some conversions leave out the padding
            shape = min(shape[0], table.rows), shape[1]
        if fault := shape_fault(table.entry, shape) or (hashed and hash_fault(table.entry, hashed)):
            raise GramletError(f"{name} does not fit the model that {self.path} describes: {fault}")
        return table.to(self.options.placement or "disk")
