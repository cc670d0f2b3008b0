"""The names of a checkpoint's files, and writes that replace a file whole or not at all."""

import glob
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import TypeVar

StrPath = str | os.PathLike[str]
T = TypeVar("T")

MANIFEST = "checkpoint.json"
_PATIENCE = 5.0 if os.name == "nt" else 0.0
_ABANDONED_AFTER = 600.0


def tensor_file(folder: Path, checksum: str) -> Path:
    return folder / f"tensors-{checksum[:16]}.safetensors"


def utc_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def write_whole(path: Path, data: bytes, *, draft: Path | None = None) -> None:
    """Give `path` the content `data`, durably. After a failure or a kill it has its old one.

    The data goes into `draft` first, which must be in the same folder. A kill leaves it there
    until a later write.
    """
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which cannot be replaced.
        path.write_bytes(data)
        return
    target = path.resolve()
    if draft is None:
        _delete_abandoned_drafts(target)
        draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as stream:
            with suppress(OSError):
                shutil.copymode(target, draft)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        patiently(lambda: draft.replace(target))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _delete_abandoned_drafts(target: Path) -> None:
    """A draft that was written to lately may be that of a living process."""
    for draft in target.parent.glob(f".{glob.escape(target.name)}.[0-9]*.draft"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file that is being read, and to read one being replaced."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()
