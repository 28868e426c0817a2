"""Lookups and a whole memory layer on one GPU, against FP8 and against the targets.

    python -m benchmarks.kernels [SECTION ...] [--out FILE]

Needs 55 GB of GPU memory and 25 GB of host memory. A missed target is reported, and is no failure.
With TRITON_INTERPRET=1 it rehearses every step on the CPU at a tiny size, and keeps no figure.
"""

import argparse
import gc
import json
import time
import traceback
from pathlib import Path

import torch
import triton

from benchmarks import RESULTS
from benchmarks.kernels import layer, lookups
from benchmarks.kernels.sizes import REHEARSAL, Sizes
from gramlet import GramletError
from gramlet._pack.placement import resolve

SECTIONS = {
    "device": lookups.from_device,
    "pinned": lookups.from_pinned,
    "basis": lookups.with_basis,
    "full": lookups.at_full_size,
    "layer": layer.with_gaterq,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), metavar="|".join(SECTIONS))
    parser.add_argument("--out", type=Path, default=RESULTS / "gpu.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    try:
        rehearsing = resolve("cuda")[1].type == "cpu"
    except GramletError as error:
        parser.error(str(error))
    name = "none: a rehearsal" if rehearsing else torch.cuda.get_device_name()
    machine = {"gpu": name, "torch": torch.__version__, "triton": triton.__version__}
    print(machine)

    torch.manual_seed(0)
    results, failed = {"machine": machine}, []
    for section in arguments.sections:
        print(f"\n{section}: {SECTIONS[section].__doc__}", flush=True)
        results[section], started = [], time.monotonic()
        try:
            for figure in SECTIONS[section](REHEARSAL if rehearsing else Sizes()):
                print(f"  {figure.what}: rehearsed" if rehearsing else figure, flush=True)
                results[section].append(figure._asdict())
        except Exception:  # a GPU's time is dear, so the other sections still run
            traceback.print_exc()
            failed.append(section)
        print(f"  took {time.monotonic() - started:.0f} s")
        if not rehearsing:
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        gc.collect()
        torch.cuda.empty_cache()
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


main()
