"""Instructions that the NEON kernels run for a 2-bit row of width 256, counted under qemu.

    python -m benchmarks.codecs.neon

Needs Debian's g++-aarch64-linux-gnu and qemu-user.
"""

import subprocess
import tempfile
from pathlib import Path

from benchmarks import RESULTS, write_rounded
from gramlet._codecs.catalogue import Format

CSRC = Path(__file__).parents[2] / "csrc"
FLAGS = "-std=c++20", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-static", "-w"


def instructions(work: Path, task: str, rows: int) -> int:
    program, search = Format(effort="fast").code(256)
    rule = program.window_bits, program.multiplier, program.increment, *program.alphabet
    words = map(str, (work, "neon", task, rows, search.seam, search.input_rms, *rule))
    command = ["qemu-aarch64", "-singlestep", "-d", "exec,nochain", "-D", "/dev/stdout", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as qemu:  # a line for each instruction
        assert qemu.stdout
        count = sum(1 for _ in qemu.stdout)
    assert qemu.returncode == 0
    return count


def main() -> None:
    sources = [path for path in (*CSRC.glob("*.cpp"), *CSRC.glob("isa/*.cpp")) if path.stem != "bindings"]
    with tempfile.TemporaryDirectory() as scratch:
        work, source = Path(scratch, "work"), Path(__file__).with_name("work.cpp")
        subprocess.check_call(["aarch64-linux-gnu-g++", *FLAGS, f"-I{CSRC}", source, *sources, "-o", work])
        results = {}
        for task, rows in (("bfloat16", 256), ("float16", 256), ("float32", 256), ("encode", 96)):
            results[task] = round(
                (instructions(work, task, 2 * rows) - instructions(work, task, rows)) / rows
            )
            print(f"{task:<10}{results[task]:>9,}")
    write_rounded(results, RESULTS / "neon-instructions.json")


if __name__ == "__main__":
    main()
