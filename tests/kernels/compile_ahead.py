"""Compile the kernel for GPUs that are not here, and print what the machine code holds, as JSON.

Each variant goes through gramlet's own launch, so its types and alignments are those of a real lookup.
Run it without TRITON_INTERPRET: python tests/gpu/compile_ahead.py [--sass] [ARCH:VARIANT ...]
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

from gramlet._codecs.catalogue import Format
from gramlet._codecs.coding import Coding
from gramlet._codecs.program import Means
from gramlet._kernels import gather, gpu

ARCHITECTURES = (80, 90, 120)
VARIANTS = {
    "cp2": {"format": Format(2), "width": 256, "tokens": 8192},
    "cp1-small": {"format": Format(1), "width": 256, "strided": True},
    "cp3-centred": {"format": Format(3), "width": 160, "runs": 16, "dtype": torch.float16},
    "cp4-ragged": {"format": Format(4), "width": 37, "dtype": torch.float32},
    "refining": {"format": Format(ladder=4), "width": 256, "refining": True, "strided": True},
}


def compile_lookup(
    architecture, format, width, tokens=1, runs=0, strided=False, refining=False, dtype=torch.bfloat16
):
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernel, compiled = gather.gather_rows, []
    run = partial(type(kernel).run, kernel)
    kernel.run = lambda *arguments, **options: compiled.append(run(*arguments, **options | {"warmup": True}))

    program = format.code(width)[0]
    means = Means(tuple(range(runs)), np.ones((runs, width), np.float32)) if runs else Means.zero(width)
    gatherer = gpu.Gatherer(
        Coding(program, None, means), [torch.empty(0)], range(0), False, torch.device("cpu")
    )
    ids = (
        torch.zeros(tokens + 1, 2, 24, dtype=torch.int32)[:, 1] if strided else torch.zeros(tokens, 48).long()
    )
    levels = torch.ones(ids.shape, dtype=torch.int32) if refining else None
    gatherer.lookup(torch.empty(*ids.shape, width, dtype=dtype), ids, levels, program.levels, refining)
    return compiled[0]


def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def describe(kernel):
    resources = dict(re.findall(r"(\w+):(\d+)", dump(kernel, "-res-usage")))
    ptx = Counter(re.findall(r"\b(?:bar|shfl|atom|(?:ld|st)\.global)[\w.]*", kernel.asm["ptx"]))
    return {
        "registers": int(resources["REG"]),
        "spilled_bytes": int(resources["STACK"]),
        "shared_bytes": kernel.metadata.shared,
        "fp8": bool(re.search("e4m3|e5m2", kernel.asm["ptx"])),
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
