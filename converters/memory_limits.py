"""The memory limit of a build process, and how a process's memory is read.

The limit is on resident memory that no file backs. A limit on address space would not do, since CUDA reserves
terabytes that it never uses. Both figures come from Linux's /proc. They are 0 on macOS, where `trtserve push`
starts a process to read a downloaded graph.
"""

import mmap
import sys
from dataclasses import dataclass
from pathlib import Path

from converters.errors import BuildMemoryError
from engines.host_memory import host_memory_bytes
from engines.sizes import format_size

MIN_BUILD_MEMORY_BYTES = 128 << 20
_ROOMY_BYTES = 8 << 30


@dataclass(frozen=True)
class MemoryUse:
    resident_bytes: int = 0
    writable_bytes: int = 0
    """All private, writable mappings, used or not. RLIMIT_DATA limits this figure."""


def default_build_memory_bytes(host_bytes: int | None = None) -> int:
    """Returns a quarter of the memory, since four builds may run at once. A small host gives up to half."""
    total_bytes = host_bytes or host_memory_bytes()
    return max(total_bytes // 4, min(total_bytes // 2, _ROOMY_BYTES))


def memory_use(pid: int | str = "self") -> MemoryUse:
    if sys.platform != "linux":
        return MemoryUse()
    _, resident, shared, _, _, writable, _ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return MemoryUse((resident - shared) * mmap.PAGESIZE, writable * mmap.PAGESIZE)


def build_memory_error(what: str, limit_bytes: int) -> BuildMemoryError:
    return BuildMemoryError(
        f"{what} needs more memory than the {format_size(limit_bytes)} that a build may use; raise "
        "--build-memory, or lower max_batch_size or the largest sizes in `shape` and `dim`"
    )
