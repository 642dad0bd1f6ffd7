"""Settings of the interpreter and the allocator that suit a server."""

import ctypes
import platform
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def tune_process(*, has_gpu: bool) -> None:
    # A GPU's worker needs the GIL back after each CUDA call. By default it could wait 5 ms, with the GPU idle.
    sys.setswitchinterval(0.0001 if has_gpu else 0.002)
    if platform.libc_ver()[0] == "glibc":
        # Keeps freed bodies for reuse. Otherwise each large request faults its pages in afresh.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 64 << 20)
