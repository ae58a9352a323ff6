"""Windows' rules for files, enforced on Linux."""

import errno
import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from recurra import storage
from recurra.language import workspace

PROCESS = Path("/proc/self")


def files_in_use():
    for link in (PROCESS / "fd").iterdir():
        with suppress(OSError):
            yield link.readlink()
    yield from map(Path, {line.split(maxsplit=5)[-1] for line in (PROCESS / "maps").read_text().splitlines()})


def enforce_file_rules(folder, monkeypatch):
    """No folder can be opened, and nothing open or mapped can be moved, replaced or deleted. Returns the refusals."""
    if not PROCESS.exists():
        pytest.skip("needs Linux's lists of open files")
    refusals, unlink = [], os.unlink

    def guarded(operation):
        def run(*paths, **options):
            base = (PROCESS / f"fd/{options['dir_fd']}").readlink() if options.get("dir_fd") else Path.cwd()
            in_use = [file for file in files_in_use() if str(file).startswith(str(folder))]
            for path in map(base.joinpath, paths):
                if any(file.is_relative_to(path) for file in in_use):
                    refusals.append(path)
                    raise PermissionError(errno.EACCES, "Access is denied")
            return operation(*paths, **options)

        return run

    class DeletedOnRelease(FileLock):
        """As filelock's is on Windows."""

        def release(self, force=False):
            held = self.is_locked
            super().release(force)
            if held:
                unlink(self.lock_file)

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(storage, "os", SimpleNamespace(**vars(os) | {"open": None}))
    monkeypatch.setattr(storage, "_POSIX", False)
    monkeypatch.setattr(workspace, "FileLock", DeletedOnRelease)
    return refusals
