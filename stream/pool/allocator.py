"""The settings of the C library's allocator in a worker and in its pool processes."""

import ctypes
import os
import platform

_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": (-1, 16 * 2**20), "MALLOC_MMAP_THRESHOLD_": (-3, 4 * 2**20)}
"""The number and the value of each parameter of `mallopt`, by the variable with which an operator can set it."""


def keep_freed_memory() -> None:
    """Have glibc keep a batch's memory for the next batch, and give larger blocks back to the system at once.

    By default it adapts both limits. A batch's audits then get new pages each time, or else the arrays that a cache
    has outgrown stay resident.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    for variable, (parameter, size) in _SETTINGS.items():
        if variable not in os.environ:
            ctypes.CDLL(None).mallopt(parameter, size)
