"""plan, compress, inspect, verify and decompress."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gramlet
from gramlet._cli.display import format_duration, meter, print_table
from gramlet._convert.fit import GPU_SHARE, HOST_SHARE
from gramlet._files import format_bytes
from gramlet._kernels.cpu import thread_count

Source = Annotated[str, Argument(help="A checkpoint folder, a .safetensors or .npy file, or a Hub id.")]
PackPath = Annotated[str, Argument(help="A pack's folder, or its Hub id.")]
Tensors = Annotated[list[str] | None, Option(help="Take this matrix, not the recognised tables. Repeatable.")]
Threads = Annotated[int | None, Option(help="By default, one for each core.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit, for a Hub id.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace what OUT holds, once the new files are whole.")
]
FirstLevel = Annotated[int | None, Option(help="1 takes a ladder's first level alone.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

STATISTICS = {
    "kurtosis": "kurtosis",
    "spectral_flatness": "spectral flatness",
    "top_direction": "top direction",
    "norm_spread": "norm p99/p1",
    "neighbour_cosine": "nearest cosine",
}


def plan(
    source: Source,
    tensor: Tensors = None,
    threads: Threads = None,
    revision: Revision = None,
    gpus: Annotated[int | None, Option(help="How many GPUs will serve the model.  [default: 1]")] = None,
    gpu_memory: Annotated[str | None, Option(help="Of each GPU, as in 80GB. Shows what fits.")] = None,
    host_memory: Annotated[str | None, Option(help="The machine's RAM, as in 512GiB.")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate size, error and time for each format from a sample, and show which fit a machine."""
    with meter("sampling"):
        report = gramlet.plan(
            source,
            tensor=tensor,
            threads=threads,
            revision=revision,
            gpus=gpus,
            gpu_memory=gpu_memory,
            host_memory=host_memory,
        )
    if as_json:
        print(json.dumps(report, indent=1))
        return
    print_table(
        ("table", "rows", "width", "stored as", "size", "means", "zero rows"),
        (
            (
                *_shape(t),
                t["source_dtype"],
                format_bytes(t["source_bytes"]),
                str(t["means"]),
                f"{t['zero_rows']:.1%}",
            )
            for t in report["tables"]
        ),
    )
    print(f"\nEncoding time is for {_kernels(report['threads'])}, and leaves out reading the source.")
    print_table(
        ("format", "size", "level 1", "error", "time"),
        (
            (
                row["flags"],
                f"{format_bytes(report['source_bytes'])} to {format_bytes(row['bytes'])}",
                format_bytes(row["first_level_bytes"]) if row["codec"] != "cp" else "",
                "unknown" if row["error"] is None else f"{row['error']:.4f}",
                format_duration(row["seconds"]),
            )
            for row in report["formats"]
        ),
    )
    _print_premises(report["tables"])
    if "fit" in report:
        _print_fit(report["fit"])


def _print_premises(tables: list[dict[str, Any]]) -> None:
    premises = {table["name"]: table["premise"] for table in tables}
    print(
        "\nThe codec assumes independent Gaussian rows. In brackets: such rows, in a sample of the same size."
    )
    print_table(
        ("table", *STATISTICS.values()),
        (
            (name, *(f"{premise['rows'][key]:.3g} ({premise['gaussian'][key]:.3g})" for key in STATISTICS))
            for name, premise in premises.items()
            if premise
        ),
    )
    for name, premise in premises.items():
        findings = premise["findings"] if premise else ["too few non-zero rows in the sample to tell"]
        for finding in findings or ["the assumption holds"]:
            print(f"{name}: {finding}")


def _print_fit(fit: dict[str, Any]) -> None:
    machine, options = fit["machine"], fit["options"]
    print(
        f"\nOn {machine['gpus']} x {format_bytes(machine['gpu_bytes'])} of GPU and "
        f"{format_bytes(machine['host_bytes'])} of host memory, beside a backbone of "
        f"{format_bytes(fit['backbone_bytes'])}. Weights may take {GPU_SHARE:.0%} of a GPU, and "
        f"{HOST_SHARE:.0%} of the host."
    )
    print_table(
        ("format", "placement", "fits", "on each GPU", "left there", "host", "frees"),
        (
            (
                option["flags"] or "original",
                _placement(option),
                "yes" if option["fits"] else "no",
                format_bytes(option["gpu_bytes"]),
                format_bytes(option["gpu_free_bytes"]) if option["gpu_free_bytes"] > 0 else "",
                format_bytes(option["host_bytes"]) if option["host_bytes"] else "",
                _freed(option),
            )
            for option in options
        ),
    )
    if fit["note"]:
        print(fit["note"])
    if not (suggested := [option for option in options if option["suggested"]]):
        print("No pack fits this machine.")
    for option in suggested:
        print(f"\nFor {option['flags']} in {_placement(option)}:", *option["commands"], sep="\n  ")


def _placement(option: dict[str, Any]) -> str:
    return option["placement"] + (f" + {option['deeper']}" if option["deeper"] else "")


def _freed(option: dict[str, Any]) -> str:
    memory = "GPU" if option["placement"] == "cuda" else "host"
    return f"{format_bytes(option['freed_bytes'])} of {memory}" if option["freed_bytes"] > 0 else ""


def compress(
    source: Source,
    out: Annotated[Path, Argument(help="The folder for the pack.")],
    bits: Annotated[int | None, Option(help="Bits per value, 1 to 4.  [default: 2]")] = None,
    ladder: Annotated[int | None, Option(help="Instead of --bits: 1 to 4 levels of one bit each.")] = None,
    signs: Annotated[bool, Option("--signs", help="Use plain sign codes as a ladder's levels.")] = False,
    effort: Annotated[str, Option(help="fast, default or best: more time for less error.")] = "default",
    tensor: Tensors = None,
    threads: Threads = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Compress a checkpoint's n-gram tables into a pack. Run it again to resume."""
    with meter(f"compressing ({gramlet.isa()})", resumes=True) as progress:
        pack = gramlet.compress(
            source,
            out,
            bits=bits,
            ladder=ladder,
            signs=signs,
            effort=effort,
            tensor=tensor,
            threads=threads,
            revision=revision,
            overwrite=overwrite,
            progress=progress,
        )
    inspect(str(pack.path))
    resumed = f", resuming after {progress.resumed_at:,} rows" if progress.resumed_at else ""
    print(f"Wrote {out} at {progress.rate:,.0f} rows/s with {_kernels(thread_count(threads))}{resumed}.")


def inspect(pack: PackPath, level: FirstLevel = None, as_json: AsJson = False) -> None:
    """Show what a pack holds."""
    report = gramlet.inspect(pack, level=level)
    if as_json:
        print(json.dumps(report, indent=1))
        return
    print_table(
        ("table", "rows", "width", "code", "bits", "effort", "size", "error"),
        (
            (
                *_shape(t),
                t["codec"],
                str(t["bits"]),
                t["effort"],
                format_bytes(t["bytes"]),
                ", ".join(f"{error:.4f}" for error in t["level_errors"]),
            )
            for t in report["tables"]
        ),
    )
    source = report["source"] + (f" at {report['revision']}" if report["revision"] else "")
    before, after = report["source_bytes"], report["bytes"]
    print(f"From {source}: {format_bytes(before)} to {format_bytes(after)}, {before / after:.1f}x smaller.")
    if (first := sum(table["first_level_bytes"] for table in report["tables"])) < after:
        print(f"Level 1 alone is {format_bytes(first)}, {before / first:.1f}x smaller.")


def verify(pack: PackPath, level: FirstLevel = None) -> None:
    """Check every byte of a pack against its checksums."""
    with meter("verifying") as progress:
        gramlet.verify(pack, level=level, progress=progress)
    print(f"{pack} is whole.")


def decompress(
    pack: PackPath,
    out: Annotated[Path, Argument(help="A .safetensors file, or a folder for one file per table.")],
    level: Annotated[
        int | None, Option(help="How many of a ladder's levels to read.  [default: all]")
    ] = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a pack's tables with the source's own names, types and scales."""
    with meter("decompressing") as progress:
        gramlet.decompress(pack, out, level=level, threads=threads, overwrite=overwrite, progress=progress)
    print(f"Wrote {out}.")


def _shape(table: dict[str, Any]) -> tuple[str, str, str]:
    return table["name"], f"{table['rows']:,}", str(table["width"])


def _kernels(threads: int) -> str:
    return f"{gramlet.isa()} kernels on {threads} thread{'s' * (threads > 1)}"
