"""A small disk of the run's own, which can be filled. It needs no root, and nothing outside the run sees it."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

SIZE = "512m"


def enter_namespace():
    """Start this program again where it may mount."""
    if "CHAOS_MAY_MOUNT" not in os.environ:
        command = ["unshare", "--user", "--map-root-user", "--mount", *sys.orig_argv]
        os.execvpe("unshare", command, os.environ | {"CHAOS_MAY_MOUNT": "1"})


@contextmanager
def mounted(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={SIZE},mode=700", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(filler):
    with filler.open("wb") as file, suppress(OSError):
        while free := os.statvfs(filler).f_bavail * os.statvfs(filler).f_bsize:
            os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, min(free, 2**26))
