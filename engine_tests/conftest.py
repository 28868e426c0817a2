import os
from unittest import mock

import pytest

if "TOYS" not in os.environ:
    pytest.exit("run these with `make test-engines`, or with `python -m engine_tests`", returncode=2)


def pytest_configure(config):
    config.addinivalue_line("markers", "every_rank: runs over 1, 2 and 4 ranks; the others, on one")
    config.addinivalue_line("markers", "several_ranks: means nothing on one rank")
    config.addinivalue_line("markers", "unplugged: runs in a process that has not loaded the plug-in")


@pytest.fixture(scope="module", params=["deepseek", "qwen"])
def toy(request):
    from engine_tests.toys import TOYS

    return TOYS[request.param]


@pytest.fixture(scope="session", autouse=True)
def large_blocks():
    """The interpreter takes about as long over a large block of the kernel as over a small one."""
    from gramlet._kernels import gpu

    with mock.patch.object(gpu, "SMALL_BATCH", gpu.Launch(groups_per_thread=64, warps=4)):
        yield
