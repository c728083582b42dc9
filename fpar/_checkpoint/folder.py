"""Replace the checkpoint in a folder so that, at every moment, the folder holds a whole one.

torch's reader starts from the file `.metadata`, which names the data files. A save writes its data
under names that no other save has, and then replaces `.metadata` in one atomic step. Only after
that are the old data files removed.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path

METADATA = ".metadata"
_DATA = re.compile(r"(fpar-[0-9a-f]{32})?_+\d+_\d+\.distcp")  # Ours, and those of torch's writer.
_DRAFT = re.compile(r"fpar-[0-9a-f]{32}\.tmp")


class Draft:
    """A checkpoint that is being written, in a subfolder of the one that it will replace.

    Args:
        name: 32 hexadecimal digits that no other save has.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self._prefix = folder, f"fpar-{name}"
        self.path = folder / f"{self._prefix}.tmp"

    def create(self) -> None:
        """Check that the folder may be written to, and clear away the drafts of failed saves."""
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise FileExistsError(f"save: {folder} is a file, but a checkpoint is a folder.")
        names = os.listdir(folder) if folder.exists() else []
        is_checkpoint = (folder / METADATA).is_file() and any(map(_DATA.fullmatch, names))
        others = [x for x in names if not (_DRAFT.fullmatch(x) or _DATA.fullmatch(x))]
        if others and not is_checkpoint:
            raise FileExistsError(
                f"save: {folder} has other files, such as {min(others)!r}, and is not a "
                "checkpoint. Choose a new or an empty folder."
            )
        for name in filter(_DRAFT.fullmatch, names):
            shutil.rmtree(folder / name)
        self.path.mkdir(parents=True)

    def part(self, process: int) -> Path:
        """Return the folder in which one process writes its share."""
        return self.path / str(process)

    def final_name(self, process: int, name: str) -> str:
        """Return the name that a data file of this process's share has in the checkpoint."""
        return f"{self._prefix}_{process}_{name.rpartition('_')[2]}"

    def commit(self, processes: int, metadata: bytes) -> None:
        """Make the draft the folder's checkpoint, and remove the data of the one before."""
        with open(self.path / METADATA, "wb") as file:
            file.write(metadata)
            file.flush()
            os.fsync(file.fileno())
        for process in range(processes):
            for path in self.part(process).glob("*.distcp"):
                os.replace(path, self.folder / self.final_name(process, path.name))
        _sync(self.folder)
        os.replace(self.path / METADATA, self.folder / METADATA)
        _sync(self.folder)
        for name in os.listdir(self.folder):
            if _DATA.fullmatch(name) and not name.startswith(self._prefix):
                (self.folder / name).unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _sync(folder: Path) -> None:
    """Make the folder's entries survive a loss of power, on systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
