"""Removing a folder that commands have filled."""

import os
import shutil
from pathlib import Path


def remove_folder(folder: Path) -> None:
    """Package managers leave folders that their owner may not write, and so could not empty."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)
