"""Linux's count of what this process holds."""

import ctypes
import re
from pathlib import Path

M_MMAP_THRESHOLD = -3


def return_freed_memory():
    """From now on freed tensors go straight back to the system."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**14)


def held_bytes():
    """Now, and at most since the last call."""
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return [1024 * int(re.search(rf"{field}:\s+(\d+)", status)[1]) for field in ("VmRSS", "VmHWM")]
