"""What link and class deployments share: readers that are never disturbed, and one writer."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import pandas as pd
import torch

from tgplug._common import require_count, seeded
from tgplug._defaults import KEEP
from tgplug.deployment.folder import Folder
from tgplug.deployment.ids import HasIds, Ids, ids_of, to_forget
from tgplug.errors import CheckpointError, SettingError
from tgplug.storage import StrPath
from tgplug.storage.store import Checkpoint

State = TypeVar("State", bound=HasIds)
_SETTINGS = ("settings", "objects", "callbacks", "reducer")


@dataclass(frozen=True)
class _Served(Generic[State]):
    stamp: bytes
    version: int
    state: State
    # A user's model need not be safe for two threads, so its readers take turns.
    turn: threading.RLock = field(default_factory=threading.RLock)


class Versioned(ABC, Generic[State]):
    """Serves the newest version of a folder, and makes each change on a copy of its own.

    A version that is being served never changes. So an answer comes wholly from one version,
    and a change that fails has nothing to undo.
    """

    KIND: ClassVar[str]

    def __init__(self, folder: StrPath) -> None:
        self._folder = Folder(folder)
        self._served: _Served[State] | None = None
        self._swap = threading.Lock()
        self._pinned: int | None = None

    @property
    def folder(self) -> Path:
        """Where the versions are kept."""
        return self._folder.path

    def status(self) -> dict[str, Any]:
        """What `tgplug status` shows.

        Returns:
            The newest `version` and its number of `events`; the kept `versions`; the folder's
            size in `bytes`; the `settings`; the log of `updates`; and, for each simple rule, the
            model's `lead` over it in the last 30 updates, as a `mean` and a 95% `margin`.
        """
        return self._folder.status()

    def rollback(self, *, to: int | None = None) -> dict[str, Any]:
        """Drop the newest version, with its events, weights, settings and log entry.

        Args:
            to: Go back to this version instead, and drop all after it.

        Returns:
            The `version` now served, its number of `events`, and the versions `undone`.

        Raises:
            CheckpointError: There is no such version.
        """
        return self._folder.rollback(to)

    def configure(self, /, *, keep: int | None = None, **settings: Any) -> dict[str, Any]:
        """Change settings for the updates to come, as a new version that `rollback` undoes.

        Args:
            keep: How many versions to keep.
            **settings: For links, options of `OnlineMetaWrapper`, such as `lr` or `late`.

        Returns:
            The new `version`, `keep`, and all `settings`.

        Raises:
            SettingError: A setting is unknown or out of range.
        """
        if keep is None and not settings:  # An empty version would push a real one out.
            return self._folder.settings()
        with self._changing() as state:
            self._configure(state, settings)
            self._commit(state, "configure", keep=keep)
            return self._folder.settings()

    def forget(self, *, sources: Ids = (), destinations: Ids = ()) -> dict[str, Any]:
        """Erase nodes' events, ids, attributes, labels and own embeddings from every kept version.

        No `rollback` brings them back. What they taught the shared weights stays.

        Args:
            sources: One id or many.
            destinations: Likewise. Where both ends share their ids, the two mean the same.

        Returns:
            The `version`, the number of `events` left in it, and the number `removed`.

        Raises:
            DataError: One of the ids is unknown, or forgotten already. Nothing is erased then.
        """

        def without_nodes(checkpoint: Checkpoint) -> Checkpoint:
            with torch.inference_mode(False), seeded(torch.device("cpu"), "load"):
                state = self._unpack(*checkpoint)
            self._forget(state, nodes)
            meta, tensors = self._pack(state)
            # What `open` was given must not become a setting of the older versions.
            return meta | {k: v for k, v in checkpoint[0].items() if k in _SETTINGS}, tensors

        with self._changing() as newest:
            before = self._newest()["events"]
            nodes = to_forget(ids_of(newest), sources, destinations)
            self._folder.store.rewrite(without_nodes)
            self._folder.drop_unfinished_fit()
            self._served = None
            now = self._newest()
        return now | {"removed": before - now["events"]}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.folder)!r})"

    @abstractmethod
    def _unpack(self, meta: dict[str, Any], tensors: dict[str, torch.Tensor]) -> State:
        """A state that shares nothing changeable with any other."""

    @abstractmethod
    def _pack(self, state: State) -> Checkpoint: ...

    @abstractmethod
    def _forget(self, state: State, nodes: torch.Tensor) -> None: ...

    def _configure(self, state: State, settings: dict[str, Any]) -> None:
        for name in settings:
            raise SettingError(f"Only keep can be changed here. To change {name}, fit again.")

    def _newest(self) -> dict[str, Any]:
        """The `version` and its number of `events`."""
        return self._folder.newest()

    def _open(self, version: int | None) -> None:
        """Load the newest version, or serve the kept `version` from now on, read-only."""
        self._pinned = version
        self._serving()

    def _answer(self, ask: Callable[..., pd.DataFrame], /, *args: Any, **kw: Any) -> pd.DataFrame:
        """`ask(state, *args, **kw)`, with the version that gave the answer in its `attrs`."""
        served = self._serving()
        with served.turn:
            answer = ask(served.state, *args, **kw)
        answer.attrs["version"] = served.version
        return answer

    def _load(self) -> State:
        # Building modules draws random numbers, perhaps while another thread trains.
        with torch.inference_mode(False), seeded(torch.device("cpu"), "load", wait=False):
            return self._unpack(*self._folder.store.read(self.KIND))

    @contextmanager
    def _reading(self) -> Iterator[State]:
        """The version being served. The block must leave it as it is."""
        served = self._serving()
        with served.turn:
            yield served.state

    def _serving(self) -> _Served[State]:
        store = self._folder.store
        served = self._served
        if served is None or served.stamp != store.stamp():
            with self._swap:
                served = self._served
                stamp = store.stamp()
                if served is None or served.stamp != stamp:
                    served = self._served = _Served(stamp, self._newest()["version"], self._load())
        return served

    @contextmanager
    def _changing(self) -> Iterator[State]:
        """A private copy of the newest version, which counts for nothing until `_commit`."""
        with self._folder.exclusive():
            yield self._load()

    @contextmanager
    def _creating(self, *, overwrite: bool, keep: int | None) -> Iterator[dict[str, Any]]:
        """For a fit. Gives the `meta` of the version that it follows, or {} in a new folder."""
        if keep is not None:
            require_count("keep", keep)  # Before the work that it is to keep.
        with self._folder.exclusive(new=True):
            if self._folder.store.exists() and not overwrite:
                raise CheckpointError(
                    f"{self.folder} already holds a model. To replace it, pass overwrite=True "
                    "(--overwrite)."
                )
            store = self._folder.store
            yield store.manifest(self.KIND).newest.meta if store.exists() else {}
            self._folder.drop_unfinished_fit()

    def _commit(
        self,
        state: State,
        action: str,
        *,
        fresh: bool = False,
        keep: int | None = None,
        serve: bool = True,
    ) -> int:
        """Store `state` as a new version, and return its number.

        `fresh` is for a model that was fitted anew. With `serve`, readers get this very object, so
        nobody else may go on changing it.
        """
        store = self._folder.store
        if keep is not None:
            require_count("keep", keep)
        elif not store.exists() or store.manifest().keep is None:
            keep = KEEP
        with self._swap:
            manifest = store.commit(
                self.KIND, *self._pack(state), action=action, keep=keep and int(keep), fresh=fresh
            )
            number = manifest.newest.number
            self._served = _Served(store.stamp(), number, state) if serve else None
        return number
