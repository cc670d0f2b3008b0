"""The names of a checkpoint's files, writes that replace a file whole or not at all, and locks."""

import errno
import glob
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from tgplug.errors import CheckpointError, SettingError

StrPath = str | os.PathLike[str]
Content = bytes | Iterable[bytes | memoryview]
"""What a file is to hold, whole or in pieces."""
T = TypeVar("T")

MANIFEST = "checkpoint.json"
SPARE = "checkpoint.spare"
LOG = "log.jsonl"
SPARE_LOG = "log.spare"
BUSY = "checkpoint.busy"
"""Exists from a writer's first write until it, or the next after a kill, has cleared up."""
TENSOR_FILES = f"tensors-{'?' * 16}.safetensors"

logger = logging.getLogger("tgplug")
_LOCK_TIMEOUT = "TGPLUG_LOCK_TIMEOUT"
_SILENT_WAIT = 5.0
_PATIENCE = 5.0 if os.name == "nt" else 0.0
_ABANDONED_AFTER = 600.0


def tensor_file(folder: Path, checksum: str) -> Path:
    return folder / f"tensors-{checksum[:16]}.safetensors"


def utc_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def strict_json(value: Any) -> str:
    """With null for each figure that does not exist, since JSON has no NaN."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def write_whole(path: Path, data: Content, *, draft: Path | None = None) -> None:
    """Give `path` the content `data`, durably. After a failure or a kill it has its old one.

    The data goes into `draft` first, which must be in the same folder. A kill leaves it there
    until a later write.
    """
    target = path.resolve()
    if draft is None:
        for old in target.parent.glob(f".{glob.escape(target.name)}.[0-9]*.draft"):
            with suppress(OSError):  # One that was written to lately may be a living process's.
                if time.time() - old.stat().st_mtime > _ABANDONED_AFTER:
                    old.unlink()
        draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as stream:
            with suppress(OSError):
                shutil.copymode(target, draft)
            stream.writelines([data] if isinstance(data, bytes) else data)
            stream.flush()
            os.fsync(stream.fileno())
        patiently(lambda: draft.replace(target))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()
    sync_folder(target.parent)


def amend(file: Path, data: bytes) -> bool:
    """Make `file` hold `data` by a change of its end, if that will do and changes no hard link."""
    with suppress(OSError):
        held = file.read_bytes()
        is_near = held != data and (data.startswith(held) or held.startswith(data))
        if is_near and file.stat().st_nlink == 1:
            with file.open("ab", buffering=0) as stream:
                stream.truncate(min(len(held), len(data)))
                stream.write(data[len(held) :])
                os.fsync(stream.fileno())
        return holds(file, data)
    return False


def sync_folder(folder: Path) -> None:
    """Make the renames in `folder` outlast a power cut. Windows and some mounts cannot."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno == errno.EIO:
            raise


def holds(file: Path, data: bytes) -> bool:
    with suppress(OSError):
        return patiently(file.read_bytes) == data
    return False


def number_from_environment(name: str, default: float, unit: str) -> float:
    try:
        return max(float(os.environ.get(name, default)), 0)
    except ValueError:
        raise SettingError(f"{name} must be a number of {unit}.") from None


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """Wait a limited time for the turn to change the folder of `file`."""
    seconds = number_from_environment(_LOCK_TIMEOUT, 600, "seconds")
    try:
        try:
            lock = _acquired(FileLock(file, fallback_to_soft=False), seconds)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            # This lock is held while its file exists, so it cannot share the other's, which stays.
            file = file.with_suffix(".soft.lock")
            lock = _acquired(SoftFileLock(file), seconds)
    except Timeout:
        raise CheckpointError(
            f"Another change still holds {file} after {seconds:g} seconds, so this one was not "
            f"made. Try again when that has ended, or set {_LOCK_TIMEOUT} to more seconds."
        ) from None
    except OSError as error:
        raise CheckpointError(
            f"Could not lock {file}, so nothing was changed: {error.strerror}."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _acquired(lock: BaseFileLock, seconds: float) -> BaseFileLock:
    with suppress(Timeout):
        lock.acquire(min(seconds, _SILENT_WAIT))
    if not lock.is_locked:
        logger.warning("Waiting for another change, which holds %s.", lock.lock_file)
        lock.acquire(max(seconds - _SILENT_WAIT, 0))
    return lock


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file that is being read, and to read one being replaced."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()
