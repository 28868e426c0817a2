"""Run one engine's tests, in that engine's environment: `python -m engine_tests vllm [pytest's arguments]`.

Each rank is a pytest process. All run the same tests in order, and meet in the engine's collectives.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ENVIRONMENT = {
    # No network, and no reports home.
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # No GPU, but Triton's kernels all the same.
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).parent / "startup"),
    "VLLM_CACHE_ROOT": str(Path(sys.prefix, "cache")),
}
TIME_LIMIT = 3600  # seconds for one run; ranks that disagree on a collective would wait for ever


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[0, 1, 2, 4], help="0 is one process without the plug-in"
    )
    given, for_pytest = parser.parse_known_args()
    os.environ.update(ENVIRONMENT)
    for name in ("VLLM_PLUGINS", "SGLANG_PLUGINS", "PYTHONDONTWRITEBYTECODE"):  # compiling takes minutes
        os.environ.pop(name, None)
    from engine_tests import toys

    tests = Path(__file__).parent / given.engine
    with tempfile.TemporaryDirectory() as scratch:
        toys.write_all(Path(scratch))
        for ranks in given.ranks:
            print(f"{given.engine}: {f'{ranks} rank(s)' if ranks else 'without the plug-in'}", flush=True)
            choice = {0: "unplugged", 1: "not unplugged and not several_ranks"}.get(ranks, "every_rank")
            if not run([str(tests), "-m", choice, *for_pytest], ranks, Path(scratch)):
                sys.exit(1)


def run(for_pytest: list[str], ranks: int, scratch: Path) -> bool:
    """Prints the first rank's output, and that of any other that fails."""
    world = max(1, ranks)
    shared = {
        "TOYS": str(scratch),
        "TEST_RANKS": str(world),
        "RENDEZVOUS": (scratch / f"meet{ranks}").as_uri(),
    }
    if not ranks:
        shared |= {"VLLM_PLUGINS": "none", "SGLANG_PLUGINS": "none"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        *["-x"] * (world > 1),
        *for_pytest,
    ]
    logs = [scratch / f"rank{rank}.log" for rank in range(world)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                environment = os.environ | shared | {"TEST_RANK": str(rank)}
                own = [*command, f"--basetemp={scratch / f'rank{rank}'}"]
                processes.append(
                    subprocess.Popen(
                        own, env=environment, stdout=output if rank else None, stderr=subprocess.STDOUT
                    )
                )
        deadline = time.monotonic() + TIME_LIMIT
        while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
            if any(codes):  # the others get a moment to report
                deadline = min(deadline, time.monotonic() + 10)
            time.sleep(0.5)
    finally:
        for process in processes:
            process.kill()
    for rank in range(1, world):
        if codes[rank] != 0:
            print(f"rank {rank}:\n{logs[rank].read_text()}")
    return codes == [0] * world


if __name__ == "__main__":
    main()
