"""python killer.py START RESULTS [NEW]

Copies the folder START to RESULTS/0, RESULTS/1 and so on. In copy N, a process writes the bundle
from NEW, or without NEW only opens the folder, and gets SIGKILL at its Nth file operation. The last
copy is the one whose process finished.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from glowbridge.bundle.folder import read_files, read_manifest, write_files

OPERATIONS = {"open", "write", "flock", "mkdir", "rmdir", "rename", "replace", "unlink", "symlink"}


def kill_at(count):
    calls = itertools.count()

    def watch(_frame, event, function):
        if event == "c_call" and function.__name__ in OPERATIONS and next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def main(start, results, new=None):
    files = new and read_files(new, read_manifest(new))
    for count in itertools.count():
        folder = shutil.copytree(start, results / str(count), symlinks=True)
        if (child := os.fork()) == 0:
            kill_at(count)
            write_files(files, folder) if new else read_manifest(folder)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
