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
import sys
from collections.abc import Iterator
from pathlib import Path

METADATA = ".metadata"
_OUR_DATA = re.compile(r"fpar-[0-9a-f]{32}_\d+_\d+\.distcp")
_DATA = re.compile(rf"{_OUR_DATA.pattern}|__\d+_\d+\.distcp")  # Also those of torch's writer.
_DRAFT = re.compile(r"fpar-[0-9a-f]{32}\.tmp")


class Draft:
    """A checkpoint that is being written, in a subfolder of the one that it will replace.

    Args:
        name: 32 hexadecimal digits that no other save has.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self._prefix = folder, f"fpar-{name}"
        self.path = folder / f"{self._prefix}.tmp"

    @contextlib.contextmanager
    def created(self) -> Iterator[None]:
        """A context in which the draft exists, and no other save can write to the folder."""
        if self.folder.exists() and not self.folder.is_dir():
            raise FileExistsError(f"save: {self.folder} is a file, but a checkpoint is a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        with _locked(self.folder):
            self._check_folder()
            self._clear_away(_OUR_DATA)  # What a killed save has left may be filling the disk.
            try:
                self.path.mkdir()
                yield
            finally:
                with contextlib.suppress(OSError):  # The next save will try again.
                    self._clear_away(_OUR_DATA)

    def _check_folder(self) -> None:
        names = os.listdir(self.folder)
        # Either sign will do, so that a damaged checkpoint or an empty one can be replaced.
        is_checkpoint = (file := self.folder / METADATA).is_file() and (
            any(map(_DATA.fullmatch, names)) or b"torch.distributed.checkpoint" in file.read_bytes()
        )
        others = [x for x in names if not (_DRAFT.fullmatch(x) or _OUR_DATA.fullmatch(x))]
        if others and not is_checkpoint:
            raise FileExistsError(
                f"save: {self.folder} has other files, such as {min(others)!r}, and is not a "
                "checkpoint. Choose a new or an empty folder."
            )

    def _clear_away(self, data: re.Pattern[str]) -> None:
        """Remove the drafts, and the files that match `data` but are not in the checkpoint."""
        names = os.listdir(self.folder)
        for name in filter(_DRAFT.fullmatch, names):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        # The names are looked for in the bytes, because the old checkpoint may not be trusted.
        metadata = (self.folder / METADATA).read_bytes() if METADATA in names else b""
        used = set(re.findall(data.pattern.encode(), metadata))
        for name in filter(data.fullmatch, names):
            if name.encode() not in used:
                (self.folder / name).unlink(missing_ok=True)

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
        with contextlib.suppress(OSError):  # The save has succeeded, whatever happens here.
            self._clear_away(_DATA)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other saves out of the folder, on systems that can. The lock ends with the process."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing is not enough if a child has been forked in the meantime.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            except BlockingIOError:
                raise RuntimeError(
                    f"save: another save is writing to {folder}. Give each run its own folder. "
                    "Processes that save together must first call fpar.distributed.init()."
                ) from None
            except OSError:
                pass  # This file system has no locks.
        yield


def _sync(folder: Path) -> None:
    """Make the folder's entries survive a loss of power, on systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
