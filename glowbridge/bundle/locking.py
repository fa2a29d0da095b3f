"""A re-entrant lock that lets one thread or process at a time use a bundle's folder."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

_POLL_SECONDS = 0.005
# Each lock that is held is recorded as its process, its thread, and the folder's device and inode.
_held: set[tuple[int, ...]] = set()


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Wait for the folder's lock. Yields False if this thread was holding it already.

    The lock is on the folder itself. So it needs no write permission, leaves no file behind, and
    ends with the process that holds it.
    """
    with ExitStack() as cleanup:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, descriptor)
        status = os.fstat(descriptor)
        holder = (os.getpid(), threading.get_ident(), status.st_dev, status.st_ino)
        is_first = holder not in _held
        if is_first:
            filelock.lock_descriptor(descriptor, poll_interval=_POLL_SECONDS)
            cleanup.callback(filelock.unlock_descriptor, descriptor)
            cleanup.callback(_held.discard, holder)
            _held.add(holder)
        yield is_first
