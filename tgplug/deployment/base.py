"""What link and class deployments share: readers that are never disturbed, and one writer."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import pandas as pd
import torch

from tgplug._common import require_count, seeded
from tgplug._defaults import KEEP
from tgplug.deployment.folder import UPDATES_BEFORE_FIT, Folder
from tgplug.deployment.ids import (
    FORGOTTEN,
    HasIds,
    Ids,
    by_role,
    ids_of,
    nodes_among,
    require_known,
    without_zeros,
)
from tgplug.errors import CheckpointError, SettingError, TgplugError
from tgplug.io.id_map import fingerprint
from tgplug.storage import StrPath
from tgplug.storage.files import logger
from tgplug.storage.store import Checkpoint


class _HasNotes(HasIds, Protocol):
    notes: dict[str, Any]


State = TypeVar("State", bound=_HasNotes)
_SETTINGS = ("settings", "objects", "callbacks", "reducer")
_RETRY_SECONDS = 30


@dataclass(frozen=True)
class _Served(Generic[State]):
    stamp: bytes
    version: int
    state: State
    stale: str | None = None
    """Why what the folder holds now could not be loaded."""
    tried: object = None
    """The folder as it was at that attempt."""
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

    @property
    def version(self) -> int:
        """The version that answers now. Each answer also has its own in `attrs["version"]`."""
        return self._serving().version

    @property
    def stale(self) -> str | None:
        """Why the folder's present version cannot be loaded, while an earlier one answers."""
        return self._serving().stale

    def status(self) -> dict[str, Any]:
        """What `tgplug status` shows.

        Returns:
            The newest `version` and its number of `events`; the kept `versions`; the folder's
            size in `bytes`; the `settings`; the log of `updates`; for each simple rule, the
            model's `lead` over it in the last 30 updates, as a `mean` and a 95% `margin`; the
            `concerns` that need attention; what `verify` returns; and `stale`.
        """
        return self._folder.status() | {"stale": self._served and self.stale}

    def verify(self) -> dict[str, Any]:
        """Check every file against its checksum.

        Returns:
            What is wrong with each `damaged` file, by name; the versions that are `whole`, and
            the `newest_whole`; and, if anything is damaged, `advice`.
        """
        return self._folder.verify()

    def backup(self, to: StrPath) -> dict[str, Any]:
        """Copy every kept version into the new folder `to`, while others read and write.

        Returns:
            The copy's newest `version`, its number of `events`, and its size in `bytes`.

        Raises:
            CheckpointError: A version is damaged, or `to` is not empty.
        """
        return self._folder.backup(to)

    def rollback(self, *, to: int | None = None) -> dict[str, Any]:
        """Drop the newest version, with its events, weights, settings and log entry.

        Args:
            to: Go back to this version instead, and drop all after it.

        Returns:
            The `version` now served, its number of `events`, and the versions `undone`.

        Raises:
            CheckpointError: There is no such version, or it is damaged. Nothing is dropped then.
        """
        self._require_writable()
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

        Nothing brings them back: no `rollback`, later table or new fit. What they taught the shared
        weights stays. Forgetting an id again changes nothing.

        Args:
            sources: One id or many.
            destinations: Likewise. Where both ends share their ids, the two mean the same.

        Returns:
            The `version`, the number of `events` left in it, and the number `removed`.

        Raises:
            DataError: No kept version knows one of the ids. Nothing is erased then.
        """
        store = self._folder.store
        names = by_role(sources, destinations)
        barred = {fingerprint(name, role) for role, some in names.items() for name in some}

        def without_ids(checkpoint: Checkpoint) -> Checkpoint:
            with torch.inference_mode(False), seeded(torch.device("cpu"), "load"):
                state = self._unpack(*checkpoint)
            # By name, since a new fit numbers the nodes anew.
            if len(nodes := nodes_among(ids_of(state), names)):
                self._forget(state, nodes)
            respelled = without_zeros(ids_of(state), names)
            state.notes[FORGOTTEN] = sorted(barred.union(respelled, state.notes.get(FORGOTTEN, ())))
            meta, tensors = self._pack(state)
            # What `open` was given must not become a setting of the older versions.
            return meta | {k: v for k, v in checkpoint[0].items() if k in _SETTINGS}, tensors

        self._require_writable()
        with self._folder.exclusive():
            before = self._newest()["events"]
            kept = store.manifest(self.KIND).versions[::-1]
            if not all(barred.issubset(one.meta["notes"].get(FORGOTTEN, ())) for one in kept):
                require_known((store.read_version(self.KIND, one.number)[1] for one in kept), names)
                store.rewrite(without_ids)
            self._folder.drop_unfinished_fit()
            self._served = None
            now = self._newest()
        return now | {"removed": before - now["events"]}

    def __repr__(self) -> str:
        pinned = "" if self._pinned is None else f", version={self._pinned}"
        return f"{type(self).__name__}({str(self.folder)!r}{pinned})"

    def __getstate__(self) -> dict[str, Any]:
        """The path and what `open` was given. The receiver loads when it is first asked."""
        return vars(self) | {"_served": None, "_swap": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _swap=threading.Lock())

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
        answer.attrs.update(version=served.version, stale=served.stale is not None)
        return answer

    def _load(self) -> State:
        return self._load_version()[1]

    def _load_version(self, number: int | None = None) -> tuple[int, State]:
        # Building modules draws random numbers, perhaps while another thread trains.
        with torch.inference_mode(False), seeded(torch.device("cpu"), "load", wait=False):
            number, checkpoint = self._folder.store.read_version(self.KIND, number or self._pinned)
            state = self._unpack(*checkpoint)
        state.ids = ids_of(state).barring(state.notes.get(FORGOTTEN, ()))
        return number, state

    @contextmanager
    def _reading(self) -> Iterator[State]:
        """The version being served. The block must leave it as it is."""
        served = self._serving()
        with served.turn:
            yield served.state

    def _serving(self) -> _Served[State]:
        """What the folder holds now or, if that cannot be loaded, what was loaded last."""
        store = self._folder.store
        served = self._served
        if served is not None and served.stamp == store.stamp() and not served.stale:
            return served
        with self._swap:
            served = self._served
            stamp = store.stamp()
            if served is None:
                served = _Served(stamp, *self._load_version())
            elif served.stamp == stamp:
                served = replace(served, stale=None, tried=None)
            else:
                served = self._followed(served, stamp)
            self._served = served
        return served

    def _followed(self, served: _Served[State], stamp: bytes) -> _Served[State]:
        # A failed load can take seconds, so it is not repeated for each request.
        attempt = stamp, self._folder.store.listing(), time.monotonic() // _RETRY_SECONDS
        if attempt == served.tried:
            return served
        try:
            return _Served(stamp, *self._load_version())
        except TgplugError as error:
            if str(error) != served.stale:
                logger.warning("Version %d is stale, and keeps serving. %s", served.version, error)
            return replace(served, stale=str(error), tried=attempt)

    def _require_writable(self) -> None:
        if self._pinned is not None:
            raise CheckpointError(f"{self!r} is read-only. To change it, open it without version=.")

    @contextmanager
    def _changing(self) -> Iterator[State]:
        """A private copy of the newest version, which counts for nothing until `_commit`."""
        self._require_writable()
        with self._folder.exclusive():
            yield self._load()

    @contextmanager
    def _creating(self, *, overwrite: bool, keep: int | None) -> Iterator[dict[str, Any]]:
        """For a fit. Gives the `meta` of the version that it follows, or {} in a new folder."""
        if keep is not None:
            require_count("keep", keep)  # Before the work that it is to keep.
        store = self._folder.store
        with self._folder.exclusive(new=True):
            if store.exists() and not overwrite:
                raise CheckpointError(
                    f"{self.folder} already holds a model. To put a new one in its place, as a "
                    "version that can be undone, pass overwrite=True (--overwrite)."
                )
            earlier = store.continued(self.KIND)
            yield earlier.newest.meta if earlier.versions else {}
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
        """Store `state` as the next version, and return its number.

        `fresh` is for a model that was fitted anew. With `serve`, readers get this very object, so
        nobody else may go on changing it.
        """
        store = self._folder.store
        if keep is not None:
            require_count("keep", keep)
        keep = int(keep or store.continued(self.KIND).keep or KEEP)
        state.notes[FORGOTTEN] = sorted(ids_of(state).barred)
        if fresh:
            state.notes[UPDATES_BEFORE_FIT] = len(state.notes["log"])
        with self._swap:
            number = store.commit(
                self.KIND, *self._pack(state), action=action, keep=keep, fresh=fresh
            )
            self._served = _Served(store.stamp(), number, state) if serve else None
        return number
