"""Everything that depends on the operating system that glowbridge itself runs on, which is Linux.

The CPUs and systems that a bundle is built for are described in `targets/` instead.
"""

import ctypes
import gc
import mmap
import os
import platform
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MACHINE = platform.machine()  # The instruction set, such as "x86_64".
CAN_LOAD_ELF = sys.platform == "linux"
SHARED_LIBRARY_SUFFIX = ".so"
PAGE_SIZE = mmap.PAGESIZE
VIRTUAL_FOLDERS = ("/proc/", "/sys/", "/dev/")  # The kernel generates the files in these.


def shared_memory(size: int) -> tuple[int, mmap.mmap]:
    """Create a sparse file in memory, and return its descriptor and a mapping of it."""
    descriptor = os.memfd_create("glowbridge")
    os.ftruncate(descriptor, size)
    return descriptor, mmap.mmap(descriptor, size)


def drop_mapped_pages(mapping: mmap.mmap) -> None:
    """Remove a mapped file's pages from this process. They come back when they are read."""
    mapping.madvise(mmap.MADV_DONTNEED)


def return_free_memory() -> None:
    """Collect garbage, and make glibc hand the free parts of its heap back to the system."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def descriptor_path(descriptor: int) -> str:
    """The path by which a child process can open a file descriptor that it inherited."""
    return f"/proc/self/fd/{descriptor}"


def process_cpu_seconds(pid: int) -> float:
    """The user and system CPU time that a process has used."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def thread_cpu_clock() -> Callable[[], float]:
    """A clock of the calling thread's CPU time, which any other thread can read."""
    clock = time.pthread_getcpuclockid(threading.get_ident())
    return lambda: time.clock_gettime(clock)


def disable_core_dumps(pid: int) -> None:
    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))


def memory_limit() -> int | None:
    """The bytes to which `ulimit -v` or `ulimit -d` holds this process, if either does."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


def is_noexec(folder: Path) -> bool:
    """Whether the folder's file system forbids running the programs and libraries in it."""
    return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


def permissions(path: Path) -> tuple[int, int, int, dict[str, bytes]]:
    """A file's mode, owner, group and extended attributes, which hold its ACL and SELinux label."""
    status = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_mode, status.st_uid, status.st_gid, attributes


def limit_own_process(memory: int) -> None:
    """Disable core dumps and cap the heap at `memory` bytes. A child calls this before `exec`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    current = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if current == resource.RLIM_INFINITY or current > memory:
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))


def kill_process_group(pid: int) -> None:
    """Kill a child that was started in a new session, and every process that it started."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
