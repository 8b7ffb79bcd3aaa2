import functools
import gc
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """`profile` and `prepare` search the heap for what a loop has set up, and need not see what was there before."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """Real logs and traces published by others. They are not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture
def one_rank(monkeypatch):
    """A real Gloo group of this process alone."""
    import torch.distributed as dist

    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@functools.cache
def has_namespaces():
    tools = all(shutil.which(tool, path="/usr/sbin:/sbin:/usr/bin:/bin") for tool in ("ip", "tc", "unshare"))
    return tools and subprocess.run(["unshare", "--user", "--map-root-user", "--net", "true"]).returncode == 0


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        # `make test-gpu` lets several ranks share one GPU.
        count = 1 if os.environ.get("DDPSIM_SHARE_GPUS") else marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} CUDA device(s)")
    if item.get_closest_marker("namespaces") and not has_namespaces():
        pytest.skip("needs Linux user namespaces and iproute2")


GPU_ORDER = ("test_what_users_run", "test_prepare", "test_wrap", "test_profile", "test_record", "test_validate")
"""`make test-gpu` stops at a time limit, so the tests of what most users run come first."""


def pytest_collection_modifyitems(config, items):
    if config.getoption("markexpr") == "gpu":
        items.sort(key=lambda item: GPU_ORDER.index(name) if (name := item.path.stem) in GPU_ORDER else len(GPU_ORDER))


@pytest.fixture(scope="session")
def kernel_guards():
    """Asks the kernel itself, so that a guard that is broken does not pass for one that cannot be had."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    offered = Path("/proc/sys/kernel/seccomp/actions_avail")
    if version < (5, 7) or not offered.exists() or "user_notif" not in offered.read_text():
        pytest.skip("needs seccomp's user notification")
