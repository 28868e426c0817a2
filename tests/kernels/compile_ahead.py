"""Compile the kernels for GPUs that are not here, and print what the machine code holds, as JSON.

Each variant goes through gramlet's own launch, so its types and alignments are those of a real lookup.
Run it without TRITON_INTERPRET: python tests/kernels/compile_ahead.py [--sass] [ARCH:VARIANT ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from gramlet._codecs.allocation import allocate
from gramlet._codecs.basis import Basis
from gramlet._codecs.catalogue import Format
from gramlet._codecs.coding import Coding, ExactRows
from gramlet._codecs.program import Means
from gramlet._kernels import gather, gather_basis, gpu

ARCHITECTURES = (80, 90, 120)
VARIANTS = {
    "cp2": {"format": Format(2), "width": 256, "tokens": 8192},
    "cp1-small": {"format": Format(1), "width": 256, "strided": True},
    "cp3-centred": {"format": Format(3), "width": 160, "runs": 16, "dtype": torch.float16},
    "cp4-ragged": {"format": Format(4), "width": 37, "dtype": torch.float32},
    "refining": {"format": Format(ladder=4), "width": 256, "refining": True, "strided": True},
    "sliced": {"format": Format(2), "width": 256, "slices": 35, "runs": 1, "exact": 256},
    "basis": {"format": Format(2, basis=True), "width": 256, "runs": 24, "tokens": 8192},
    "basis-small": {"format": Format(2, basis=True), "width": 576, "runs": 1, "exact": 256},
    "basis-ragged": {"format": Format(3, basis=True), "width": 37, "slices": 3, "dtype": torch.float32},
    "basis-refining": {"format": Format(ladder=4, basis=True), "width": 160, "runs": 16, "tokens": 8192}
    | {"refining": True, "strided": True},
}


def coding_for(format, width, runs=0, slices=1, exact=0):
    """Only its shapes and types reach the compiler."""
    starts, row_width = tuple(range(max(runs, 1))), slices * width
    if format.basis:
        allocation, matrices = allocate(np.ones(width), format), (len(starts), slices)
        scales = np.ones((*matrices, len(allocation.edges) - 1, width), np.float32)
        code = Basis(allocation, starts, np.ones((*matrices, width, width), np.int8), scales)
    else:
        code = format.code(width)[0]
    means = Means(starts, np.full((len(starts), row_width), runs, np.float32))
    kept = ExactRows(np.arange(exact), np.ones((exact, row_width), np.float32)) if exact else None
    return Coding(code, None, means, slices, kept)


def compile_lookup(
    architecture, format, tokens=1, strided=False, refining=False, dtype=torch.bfloat16, **shape
):
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernel, compiled = gather_basis.gather_rows_in_basis if format.basis else gather.gather_rows, []
    run = partial(type(kernel).run, kernel)
    kernel.run = lambda *arguments, **options: compiled.append(run(*arguments, **options | {"warmup": True}))

    coding = coding_for(format, **shape)
    gatherer = gpu.Gatherer(coding, [torch.empty(0)], range(0), False, torch.device("cpu"))
    ids = (
        torch.zeros(tokens + 1, 2, 24, dtype=torch.int32)[:, 1] if strided else torch.zeros(tokens, 48).long()
    )
    levels = torch.ones(ids.shape, dtype=torch.int32) if refining else None
    out = torch.empty(*ids.shape, coding.width, dtype=dtype)
    gatherer.lookup(out, ids, levels, coding.code.levels, refining)
    return compiled[0]


def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def describe(kernel):
    resources = dict(re.findall(r"(\w+):(\d+)", dump(kernel, "-res-usage")))
    ptx = Counter(re.findall(r"\b(?:bar|shfl|atom|mma|(?:ld|st)\.global)[\w.]*", kernel.asm["ptx"]))
    return {
        "registers": int(resources["REG"]),
        "spilled_bytes": int(resources["STACK"]),
        "shared_bytes": kernel.metadata.shared,
        "fp8": bool(re.search("e4m3|e5m2", kernel.asm["ptx"])),
        "fused": "FFMA" in dump(kernel, "-sass"),
        "ptx": ptx,
    }


if __name__ == "__main__":
    named = [name for name in sys.argv[1:] if name != "--sass"]
    for name in named or [
        f"{architecture}:{variant}" for architecture in ARCHITECTURES for variant in VARIANTS
    ]:
        architecture, variant = name.split(":")
        kernel = compile_lookup(int(architecture), **VARIANTS[variant])
        print(
            dump(kernel, "-sass") if "--sass" in sys.argv else json.dumps({"name": name} | describe(kernel))
        )
