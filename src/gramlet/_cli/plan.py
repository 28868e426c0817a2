"""`gramlet plan`."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import gramlet
from gramlet._cli.display import (
    describe_kernels,
    explain_error,
    format_duration,
    meter,
    print_paragraph,
    print_table,
    shape_cells,
)
from gramlet._cli.options import (
    AsJson,
    ExactRows,
    FittingText,
    ForModel,
    Revision,
    Source,
    Tensors,
    TextField,
    Threads,
)
from gramlet._plan.fit import GPU_SHARE, host_share
from gramlet._plan.machine import Machine
from gramlet._plan.recipe import DOWNLOAD_SPEED
from gramlet._sources.rounding import COARSE
from gramlet._util.files import format_bytes


def plan(
    source: Source,
    for_model: ForModel = False,
    text: FittingText = None,
    text_field: TextField = None,
    exact_rows: ExactRows = None,
    tensor: Tensors = None,
    threads: Threads = None,
    revision: Revision = None,
    gpus: Annotated[
        int | None,
        Option(help="The number of GPUs that will serve the model.  [default: 1 if you pass --gpu-memory]"),
    ] = None,
    gpu_memory: Annotated[str | None, Option(help="The memory of each GPU, such as 24GB.")] = None,
    host_memory: Annotated[
        str | None, Option(help="The machine's RAM, such as 64GB. Pass it to see which formats fit.")
    ] = None,
    unified_memory: Annotated[
        bool | None,
        Option(
            help="Whether the GPU shares the machine's RAM.  [default: yes on a Mac, GB10 or Strix Halo "
            "with that much RAM]"
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate the size, error and time of each format.

    This reads a sample of each table and writes nothing. With --host-memory, it also shows which formats fit
    your machine.
    """
    arguments = {name: value for name, value in locals().items() if name != "as_json"}
    with meter("planning", first="sampling"):
        report = gramlet.plan(**arguments)
    if as_json:
        print(json.dumps(report, indent=1))
        return
    print_table(
        ("table", "rows", "width", "stored as", "size"),
        ((*shape_cells(t), t["source_dtype"], format_bytes(t["source_bytes"])) for t in report["tables"]),
    )
    print_paragraph(
        f"\nThe encoding times are for {describe_kernels(report['threads'])}, and do not include reading "
        "the source."
    )
    _print_formats(report)
    explain_error(report["tables"])
    _print_ggml_types(report)
    for advice in report["advice"]:
        print(f"\n{advice}")
    if report["llama_cpp"] and not ("fit" in report and report["llama_cpp_build"]):
        print("\nTo serve a pack from llama.cpp:", *report["llama_cpp"], sep="\n  ")
    if "fit" in report:
        _print_fit(report["fit"])
    if build := report["llama_cpp_build"]:
        if build["fault"]:
            print_paragraph(f"\nThis machine cannot serve the result yet, since {build['fault']}.")
        else:
            print("\nThe llama-server on your PATH knows this model, and loads gramlet's plug-in.")


def _print_formats(report: dict[str, Any]) -> None:
    lost = max(table["source_error"] for table in report["tables"])
    columns = {
        "format": lambda row: re.sub(r" --(for-model|text) ?.*", "", row["flags"]),
        "basis": lambda row: "yes" if row["basis"] else "",
        "size": lambda row: f"{format_bytes(report['source_bytes'])} to {format_bytes(row['bytes'])}",
        "level 1": lambda row: format_bytes(row["first_level_bytes"]) if row["codec"] != "cp" else "",
        "error": lambda row: "unknown" if row["error"] is None else f"{row['error']:.4f}",
        "total error": lambda row: f"{row['error'] + lost:.4f}" if lost >= COARSE and row["error"] else "",
        "weighted error": lambda row: "" if row["reader_error"] is None else f"{row['reader_error']:.4f}",
        "time": lambda row: format_duration(row["seconds"]),
    }
    shown = {
        title: cells for title, cell in columns.items() if any(cells := list(map(cell, report["formats"])))
    }
    print_table(list(shown), zip(*shown.values(), strict=True))
    if "level 1" in shown:
        print("Level 1 is the part of a ladder that GateRQ keeps in fast memory.")
    if "weighted error" in shown:
        print("The weighted error counts each direction by how much it matters to the model.")


def _print_ggml_types(report: dict[str, Any]) -> None:
    widths = " and ".join(map(str, sorted({table["width"] for table in report["tables"]})))
    if not report["ggml_types"]:
        print(f"\nNone of ggml's types under 8 bits fits rows of width {widths}.")
        return
    print_paragraph(
        f"\nFor comparison, the next table shows llama.cpp's own types for rows of width {widths}. An error "
        "marked ~ was measured on random numbers, and not on your rows."
    )
    packs = [row for row in report["formats"] if row["codec"] == "cp" and row["effort"] == "default"]

    def smallest_as_good(error: float | None) -> str:
        good = [row for row in packs if None not in (error, row["error"]) and row["error"] <= error]
        return f"--bits {good[0]['bits']}, {format_bytes(good[0]['bytes'])}" if good else ""

    print_table(
        ("type", "bits", "size", "error", "smallest pack that is as accurate"),
        (
            (
                row["type"],
                f"{row['bits']:.2f}",
                format_bytes(row["bytes"]),
                "unknown"
                if row["error"] is None
                else ("" if row["measured"] else "~") + f"{row['error']:.4f}",
                smallest_as_good(row["error"]),
            )
            for row in report["ggml_types"]
        ),
    )


def _print_fit(fit: dict[str, Any]) -> None:
    machine, options = Machine(**fit["machine"]), fit["options"]
    print_paragraph(f"\n{_describe_machine(machine, fit['backbone_bytes'])}")
    columns: dict[str, Callable[[dict[str, Any]], str]] = {
        "format": lambda option: option["flags"] or "original",
        "placement": _placement,
        "fits": lambda option: "yes" if option["fits"] else "no",
    }
    if machine.unified:
        columns["in memory"] = lambda option: _if_any(option["host_bytes"])
        columns["left"] = lambda option: _if_any(machine.host_bytes - option["host_bytes"])
        columns["saves"] = lambda option: _if_any(option["freed_bytes"])
    else:
        columns["per GPU"] = lambda option: _if_any(option["gpu_bytes"])
        columns["left per GPU"] = lambda option: _if_any(option["gpu_free_bytes"])
        columns["host"] = lambda option: _if_any(option["host_bytes"])
        columns["saves"] = _freed
    shown = {title: cells for title, cell in columns.items() if any(cells := list(map(cell, options)))}
    print_table(list(shown), zip(*shown.values(), strict=True))
    if machine.unified:
        print_paragraph(
            "The GPU and the host share one memory, so moving a table to the host frees nothing. If your "
            "machine has separate memories, pass --no-unified-memory."
        )
    if any(option["placement"] == "disk" for option in options):
        print_paragraph("On disk, rows are read when they are needed, and any spare memory caches them.")
    if fit["note"]:
        print_paragraph(fit["note"])
    if not (suggested := [option for option in options if option["suggested"]]):
        print("No pack fits this machine.")
    for option in suggested:
        title = f"\nRecommended: {option['flags']}, with the placement {_placement(option)}"
        print(title, *option["commands"], sep="\n  ")
        print_paragraph(_describe_costs(option["costs"]))


def _describe_machine(machine: Machine, backbone: int) -> str:
    host, gpu = format_bytes(machine.host_bytes), format_bytes(machine.gpu_bytes)
    if machine.unified:
        count = f"{machine.gpus} x " if machine.gpus > 1 else ""
        memory, share = f"{count}{host} of unified memory", "it"
        gpu_share = f"the {gpu} that a GPU may use" if 0 < machine.gpu_bytes < machine.host_bytes else ""
    else:
        gpus = f"{machine.gpus} x {gpu} of GPU memory and " if machine.gpus else ""
        memory = f"{gpus}{host} of host memory"
        share, gpu_share = "the host's memory", "each GPU's" if machine.gpus else ""
    return (
        f"The machine has {memory}, and the backbone takes {format_bytes(backbone)}. "
        f"The plan lets weights take {host_share(machine):.0%} of {share}"
        + (f", and {GPU_SHARE:.0%} of {gpu_share}." if gpu_share else ".")
    )


def _describe_costs(costs: dict[str, float]) -> str:
    fetched = costs["download_bytes"]
    return (
        f"That {f'downloads {format_bytes(fetched)}, ' if fetched else ''}uses up to "
        f"{format_bytes(costs['disk_bytes'])} of disk, and takes about {format_duration(costs['seconds'])}"
        f"{f' at {format_bytes(DOWNLOAD_SPEED)} per second' if fetched else ''}."
    )


def _if_any(size: int) -> str:
    return format_bytes(size) if size > 0 else ""


def _placement(option: dict[str, Any]) -> str:
    return option["placement"] + (f" + {option['deeper']}" if option["deeper"] else "")


def _freed(option: dict[str, Any]) -> str:
    memory = "GPU" if option["placement"] == "cuda" else "host"
    return f"{format_bytes(option['freed_bytes'])} of {memory}" if option["freed_bytes"] > 0 else ""
