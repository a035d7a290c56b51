"""Settings for glibc's allocator, which a process reads from its environment as it starts."""

import os

# glibc would hand each large tensor back to the kernel, and fault it in again at the next step.
KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # transparent huge pages, where the kernel allows
}
# The server's heap would fragment around old replies, so each large array gets its own mapping.
RETURN_MEMORY = KEEP_MEMORY | {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
    "MALLOC_ARENA_MAX": "1",
}


def prepare_for_workers() -> None:
    """In the simulation's process, whose own allocator has read its settings by now."""
    for name, value in RETURN_MEMORY.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    for name, value in KEEP_MEMORY.items():
        os.environ.setdefault(name, value)
