"""What link and class deployments share.

They are spoken to in the caller's own ids, by readers that are never disturbed, and by one writer.
"""

import re
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import pandas as pd
import torch
from torch import Tensor

from tgplug._common import require_count, seeded
from tgplug._defaults import KEEP
from tgplug.deployment.folder import UPDATES_BEFORE_FIT, Folder
from tgplug.errors import CheckpointError, DataError, SettingError, TgplugError
from tgplug.io.id_map import OTHER_ROLE, IdMap, Role, composed, fingerprint
from tgplug.storage import StrPath, section
from tgplug.storage.damage import Maps
from tgplug.storage.files import MANIFEST, TENSOR_FILES, logger
from tgplug.storage.manifest import Checkpoint, Version

Ids = str | int | Iterable[str | int]
UNFINISHED_FIT = "unfinished-fit"
_SETTINGS = ("settings", "objects", "callbacks", "reducer")
_RETRY_SECONDS = 30


class Deployed(Protocol):
    notes: dict[str, Any]
    ids: Any

    def forget(self, nodes: Tensor, /) -> object: ...

    def _to_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]: ...


State = TypeVar("State", bound=Deployed)


def ids_of(state: Deployed) -> IdMap:
    assert isinstance(state.ids, IdMap)
    return state.ids


def as_names(given: Any, what: str) -> list[str]:
    """One id or many as text, as the reader spells them: pandas turns 7 into 7.0 beside a gap."""
    if isinstance(given, pd.DataFrame):
        raise SettingError(f"{what} must be a list of ids, not a table. Pass one of its columns.")
    listed = given.tolist() if hasattr(given, "tolist") else given
    names = []
    for name in listed if is_many(listed) else [listed]:
        if is_many(name) or pd.isna(name) or re.search("[\ud800-\udfff]", str(name)):
            raise DataError(f"{what} must hold ids, as numbers or UTF-8, but holds {name!r}.")
        names.append(str(int(name) if isinstance(name, float) and name.is_integer() else name))
    return names


def known(ids: IdMap, given: Ids, role: Role = "destination") -> Tensor:
    """The nodes of ids that must all be in the map."""
    names = as_names(given, f"{role}s")
    nodes = ids.encode(names, role, allow_unknown=True)
    for place in (nodes == len(ids)).nonzero().flatten()[:1].tolist():
        other = OTHER_ROLE[role]
        if int(ids.encode(names[place], other, allow_unknown=True)) < len(ids):
            cure = f"There is a {other} with that id, so ask for it in that role."
        else:
            cure = "Ids are text, so write it exactly as the events do."
        raise DataError(f"There is no {role} {names[place]!r}. {cure}")
    return nodes


class _Subjects:
    """Whom to forget. They go by name, since a new fit numbers the nodes anew."""

    def __init__(self, sources: Ids, destinations: Ids) -> None:
        given: dict[Role, Ids] = {"source": sources, "destination": destinations}
        self.named = [
            (composed(name), role) for role in given for name in as_names(given[role], f"{role}s")
        ]
        if not self.named:
            raise SettingError(
                "Name whom to forget, with sources= (--source) or destinations= (--destination)."
            )

    def require_known(self, maps: Sequence[IdMap]) -> None:
        """Raise for an id that none of the `maps` holds or has forgotten, such as a typo."""
        for name, role in self.named:
            if not any(name in ids.numbers(role) or ids.bars([name], role)[0] for ids in maps):
                known(maps[-1], name, role)

    def are_gone_from(self, ids: IdMap) -> bool:
        return not len(self.nodes(ids)) and self.barred_from(ids).barred == ids.barred

    def nodes(self, ids: IdMap) -> Tensor:
        found = (ids.numbers(role).get(name) for name, role in self.named)
        return torch.tensor([node for node in found if node is not None], dtype=torch.long)

    def barred_from(self, ids: IdMap) -> IdMap:
        """Also as a spreadsheet saves them, without leading zeros, unless those are other ids."""
        short = ((name.lstrip("0") or "0", role) for name, role in self.named if name.isdecimal())
        free = [(name, role) for name, role in short if name not in ids.numbers(role)]
        return ids.barring(fingerprint(name, role) for name, role in self.named + free)


def is_many(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


@dataclass(frozen=True)
class _Served(Generic[State]):
    stamp: bytes
    version: int
    state: State
    maps: Maps
    stale: str | None = None
    """Why what the folder holds now could not be loaded."""
    tried: object = None
    """The folder as it was at that attempt."""
    # A user's model need not be safe for two threads, so its readers take turns.
    turn: threading.RLock = field(default_factory=threading.RLock)


class Versioned(Folder, ABC, Generic[State]):
    """Serves the newest version of a folder, and makes each change on a copy of its own.

    A version that is being served never changes. So an answer comes wholly from one version,
    and a change that fails has nothing to undo.
    """

    KIND: ClassVar[str]

    def __init__(self, folder: StrPath) -> None:
        super().__init__(folder)
        self._served: _Served[State] | None = None
        self._swap = threading.Lock()
        self._pinned: int | None = None
        """The kept version to serve, read-only, instead of the newest."""
        self._maps: Maps | None = None
        """Those of the change that is being made."""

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
            What `settings` and `verify` do; the kept `versions`; the folder's size in `bytes`; the
            log of `updates`; for each simple rule, the model's `lead` over it in the last 30
            updates, as a `mean` and a 95% `margin`; the `concerns` that need attention; `stale`.
        """
        try:
            stale = self._served and self.stale
        except CheckpointError as error:
            stale = str(error)
        return super().status() | {"stale": stale}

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
            return self.settings()
        with self._changing() as state:
            self._configure(state, settings)
            self._commit(state, "configure", keep=keep)
            return self.settings()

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
        subjects = _Subjects(sources, destinations)

        def without_subjects(checkpoint: Checkpoint) -> Checkpoint:
            state = self._state_of(checkpoint)
            # Earlier releases may have kept two spellings of one id, which are found in turn.
            while len(nodes := subjects.nodes(ids_of(state))):
                self._forget(state, nodes)
            state.ids = subjects.barred_from(ids_of(state))
            meta, tensors = self._checkpoint_of(state)
            # What `open` was given must not become a setting of the older versions.
            return meta | {k: v for k, v in checkpoint[0].items() if k in _SETTINGS}, tensors

        with self._exclusive():
            before = self._newest()["events"]
            kept = self._store.manifest(self.KIND).versions
            stored = (self._store.read_version(self.KIND, one.number, self._maps) for one in kept)
            maps = [IdMap.from_tensors(section("ids", tensors)) for _, (_, tensors) in stored]
            subjects.require_known(maps)
            if not all(map(subjects.are_gone_from, maps)):
                self._store.rewrite(without_subjects)
            shutil.rmtree(self.folder / UNFINISHED_FIT, ignore_errors=True)
            self._served = None
            now = self._newest()
        return now | {"removed": before - now["events"]}

    def __repr__(self) -> str:
        pinned = "" if self._pinned is None else f", version={self._pinned}"
        return f"{type(self).__name__}({str(self.folder)!r}{pinned})"

    def __getstate__(self) -> dict[str, Any]:
        """The path and what `open` was given. The receiver loads when it is first asked."""
        return vars(self) | {"_served": None, "_swap": None, "_maps": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _swap=threading.Lock())

    @abstractmethod
    def _unpack(self, meta: dict[str, Any], tensors: dict[str, torch.Tensor]) -> State:
        """A state that shares nothing changeable with any other."""

    def _derived(self, state: State) -> dict[str, torch.Tensor]:
        """What `_unpack` may find beside the newest version, so as not to compute it."""
        return {}

    def _forget(self, state: State, nodes: torch.Tensor) -> None:
        state.forget(nodes)

    def _takes_turns(self, state: State) -> bool:
        """Readies a served state for answers, and says whether its readers must take turns."""
        return True

    def _configure(self, state: State, settings: dict[str, Any]) -> None:
        for name in settings:
            raise SettingError(f"Only keep can be changed here. To change {name}, fit again.")

    def _answer(self, ask: Callable[[State], pd.DataFrame]) -> pd.DataFrame:
        """`ask(state)`, with the version that gave the answer in its `attrs`."""
        served = self._serving()
        try:
            with served.turn if self._takes_turns(served.state) else nullcontext():
                answer = ask(served.state)
        finally:  # Damage may also show as any other error.
            served.maps.require_untouched()
        answer.attrs.update(version=served.version, stale=served.stale is not None)
        return answer

    def _load(self, number: int | None = None, maps: Maps | None = None) -> tuple[int, State]:
        """A private copy. With `maps` it copies next to nothing, and they must be watched."""
        number, checkpoint = self._store.read_version(self.KIND, number or self._pinned, maps)
        return number, self._state_of(checkpoint)

    def _copy(self, state: State) -> State:
        """Of a served `state`. While the folder has not moved on, it shares the mapped files."""
        if (served := self._served) and served.state is state:
            with suppress(CheckpointError):
                copy = self._load(served.version, served.maps)[1]
                if self._store.stamp() == served.stamp:
                    return copy
        return self._state_of(self._checkpoint_of(state))

    def _state_of(self, checkpoint: Checkpoint) -> State:
        # Building modules draws random numbers, perhaps while another thread trains.
        with torch.inference_mode(False), seeded(torch.device("cpu"), "load", wait=False):
            state = self._unpack(*checkpoint)
        state.ids = ids_of(state).barring(state.notes.get("forgotten", ()))
        return state

    def _checkpoint_of(self, state: State) -> Checkpoint:
        state.notes["forgotten"] = sorted(ids_of(state).barred)
        return state._to_state()

    def _serving(self) -> _Served[State]:
        """What the folder holds now or, if that cannot be loaded, what was loaded last."""
        served = self._served
        is_current = served and served.stamp == self._store.stamp() and not served.stale
        if served and is_current and not served.maps.touched():
            return served
        with self._swap:
            if self._served and self._served.maps.touched():
                self._served = None
            served = self._served = self._followed(self._served)
        return served

    def _followed(self, served: _Served[State] | None) -> _Served[State]:
        stamp = self._store.stamp()
        if served and served.stamp == stamp:
            return replace(served, stale=None, tried=None)
        # A failed load can take seconds, so it is not repeated for each request.
        files = self._store.listing(TENSOR_FILES, MANIFEST)
        attempt = stamp, files, time.monotonic() // _RETRY_SECONDS
        if served and attempt == served.tried:
            return served
        try:
            maps = Maps()
            return _Served(stamp, *self._load(None, maps), maps)
        except TgplugError as error:
            if served is None:
                raise
            if str(error) != served.stale:
                logger.warning("Version %d is stale, and keeps serving. %s", served.version, error)
            return replace(served, stale=str(error), tried=attempt)

    @contextmanager
    def _exclusive(self, *, new: bool = False) -> Iterator[None]:
        if self._pinned is not None:
            raise CheckpointError(f"{self!r} is read-only. To change it, open it without version=.")
        with super()._exclusive(new=new):
            self._maps = Maps()
            try:
                yield
            except Exception:
                self._maps.require_untouched()  # Damage may show as any error.
                raise
            finally:
                self._maps = None

    @contextmanager
    def _changing(self) -> Iterator[State]:
        """A private copy of the newest version, which counts for nothing until `_commit`."""
        with self._exclusive():
            yield self._load(None, self._maps)[1]

    @contextmanager
    def _creating(self, *, overwrite: bool, keep: int | None) -> Iterator[Version]:
        """For a fit. Gives the version that it follows, which in a new folder is empty."""
        if keep is not None:
            require_count("keep", keep)  # Before the work that it is to keep.
        with self._exclusive(new=True):
            if self._store.exists() and not overwrite:
                raise CheckpointError(
                    f"{self.folder} already holds a model. To put a new one in its place, as a "
                    "version that can be undone, pass overwrite=True (--overwrite)."
                )
            earlier = self._store.continued(self.KIND)
            yield earlier.newest if earlier.versions else Version(0, "", "", [], {}, {})

    def _commit(
        self, state: State, action: str, *, keep: int | None = None, serve: bool = True
    ) -> None:
        """Store `state` as the next version.

        With `serve`, readers get this very object, so nobody else may go on changing it.
        """
        if keep is not None:
            require_count("keep", keep)
        earlier = self._store.continued(self.KIND)
        keep = int(keep or earlier.keep or KEEP)
        fresh = action in ("fit", "refit")
        if fresh and earlier.versions:
            state.notes[UPDATES_BEFORE_FIT] = len(self._store.log(earlier.newest))
        meta, tensors = self._checkpoint_of(state)
        tensors |= self._derived(state)
        maps = self._maps or Maps()
        with self._swap:
            number = self._store.commit(
                self.KIND, meta, tensors, action=action, keep=keep, fresh=fresh, maps=maps
            )
            self._served = _Served(self._store.stamp(), number, state, maps) if serve else None
        if fresh:
            shutil.rmtree(self.folder / UNFINISHED_FIT, ignore_errors=True)
