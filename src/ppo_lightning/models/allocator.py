"""Sparing a CPU run the cost of fresh memory."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would hand them back, and every step would fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # The most that it accepts.
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
