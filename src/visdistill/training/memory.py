"""Keeping freed memory in the process, so that a training step on a CPU does not fault it in again."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Any `mallopt` ends glibc's own adjusting of the thresholds for good. These are the values that it reaches
# in a process with large tensors; its starting values would leave everything afterwards slower than before.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}
_USERS_CHOICES = ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")

_keeping = False


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc gives each large tensor back to the kernel, and the next one pays a fault for every page.

    In this block it keeps them, and at the end hands them back. Other C libraries are left alone.
    """
    global _keeping
    if _keeping or platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _USERS_CHOICES):
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _KEEPING.items():
        libc.mallopt(*option)
    _keeping = True
    try:
        yield
    finally:
        _keeping = False
        for option in _USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
