"""The checkpoint format: a folder with a JSON manifest and one safetensors file.

The tensor file is named after its checksum and written first. Replacing the manifest is then the
one step that turns the old checkpoint into the new one, so a crash leaves either of them whole.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor

from tgplug._distributed import is_mine
from tgplug.errors import CheckpointError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"

StrPath = str | os.PathLike[str]


def write_checkpoint(
    path: StrPath, kind: str, meta: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Atomically store JSON-able `meta` and `tensors` in the folder `path`; rank 0 alone writes."""
    if not is_mine(0):
        return
    folder = Path(path)
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, but a checkpoint is a folder. Name another.")
    folder.mkdir(parents=True, exist_ok=True)
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    with FileLock(folder / "checkpoint.lock"):
        draft = folder / "checkpoint.draft"
        save_file(copies, draft)
        checksum = file_checksum(draft)
        current = _tensor_file(folder, checksum)
        _commit(draft, current)
        body = {"format": FORMAT_VERSION, "kind": kind, "tensors_sha256": checksum, "meta": meta}
        draft.write_text(json.dumps({**body, "sha256": _body_checksum(body)}, indent=1), "utf-8")
        _commit(draft, folder / MANIFEST)
        for stale in folder.glob(f"tensors-{'?' * 16}.safetensors"):
            if stale != current:
                stale.unlink()


def read_checkpoint(path: StrPath, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The `meta` and the CPU tensors of a checkpoint, after checking all of it."""
    folder = Path(path)
    body = read_manifest(folder, kind)
    while True:
        file = _tensor_file(folder, body["tensors_sha256"])
        try:
            if file_checksum(file) != body["tensors_sha256"]:
                raise _damaged(file, "its checksum is wrong, so it was cut off or altered")
            return body["meta"], {name: value.clone() for name, value in load_file(file).items()}
        except FileNotFoundError:
            # Readers take no lock, so a writer may just have moved on to a newer checkpoint.
            newer = read_manifest(folder, kind)
            if newer == body:
                raise _damaged(file, "the file is missing") from None
            body = newer


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` under the names `prefix/name`."""
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    head = f"{prefix}/"
    return {name[len(head) :]: value for name, value in tensors.items() if name.startswith(head)}


def file_checksum(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    file = folder / MANIFEST
    if not file.is_file():
        raise CheckpointError(f"{folder} holds no checkpoint: {MANIFEST} is missing.")
    try:
        body: dict[str, Any] = json.loads(file.read_text("utf-8"))
        version = int(body["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(file, "it is not a whole manifest") from error
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has checkpoint format {version}, newer than the format {FORMAT_VERSION} "
            "that this tgplug reads. Upgrade tgplug."
        )
    if body.pop("sha256", None) != _body_checksum(body):
        raise _damaged(file, "its checksum is wrong, so it was altered")
    if body["kind"] != kind:
        raise CheckpointError(f"{folder} holds a checkpoint of {body['kind']}, not of {kind}.")
    return body


def _tensor_file(folder: Path, checksum: str) -> Path:
    return folder / f"tensors-{checksum[:16]}.safetensors"


def _body_checksum(body: Mapping[str, Any]) -> str:
    # Through JSON once first, so that keys are the strings that a reader will see.
    canonical = json.dumps(json.loads(json.dumps(body)), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()


def _commit(draft: Path, final: Path) -> None:
    with draft.open("r+b") as stream:
        os.fsync(stream.fileno())
    draft.replace(final)
    if os.name == "posix":
        folder = os.open(final.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} is damaged: {cause}. Restore the checkpoint from a backup.")
