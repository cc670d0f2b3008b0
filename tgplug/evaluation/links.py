"""The standard link protocol (Poursafaei et al. 2022, DyGLib): one false pair per true link."""

from __future__ import annotations

import random
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress, require_choice, require_count, seeded, silent
from tgplug._defaults import EPOCHS
from tgplug.core import TemporalModel
from tgplug.errors import EventError, SettingError
from tgplug.evaluation.online import wrapped_copy
from tgplug.evaluation.seeds import over_seeds, with_deviation
from tgplug.evaluation.tgb import tgb_split
from tgplug.graph import Events, as_events
from tgplug.graph.events import split_chunks
from tgplug.graph.ragged import find, pair_key, reduce_by, split_key, where_set
from tgplug.models.heuristics import EdgeBank
from tgplug.online import OnlineMetaWrapper, Preset
from tgplug.online.settings import as_preset
from tgplug.online.train.loop import MaskedEvents
from tgplug.online.weights.parameters import trainable

Candidate = TemporalModel | OnlineMetaWrapper
# Train as the protocol tests: each link at its own time, by itself against a false one.
_TRAINING = {"loss": "bce", "advance": "event"}

_PAIRS_AT_ONCE = 2048
_EDGEBANK_WINDOW = 0.15
_KEYS = ("name", "setting", "negatives")
_METRICS = ("ap", "auc")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    # At the start of a row, these would be taken for options of the line break before it.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
NEGATIVES = ("random", "historical", "inductive")
# DyGLib's seed. It draws from a set in hash order, so its nodes differ all the same.
_HELD_OUT_SEED = 2020


@dataclass(frozen=True)
class LinkResult:
    """What `evaluate_links` measured. Add results together to get one table of several models.

    Attributes:
        runs: One row for each `name`, `seed`, `split`, `setting` and kind of `negatives`, with
            its average precision `ap` and its area under the ROC curve `auc`.

    Example:
        >>> run = {"split": "test", "setting": "transductive", "negatives": "random", "auc": 0.9}
        >>> result = LinkResult([run | {"name": "a_b", "seed": 0, "ap": 0.8}])
        >>> print(result.to_markdown())
        | Model | Setting | AP, random | AUC, random |
        | --- | --- | --: | --: |
        | a\\_b | transductive | 0.800 | 0.900 |
    """

    runs: Sequence[Mapping[str, Any]]

    def __add__(self, other: LinkResult) -> LinkResult:
        return LinkResult([*self.runs, *other.runs])

    def rows(self, split: str = "test") -> list[dict[str, Any]]:
        """The means over seeds on the `"test"` or the `"validation"` events.

        Returns:
            Rows of `name`, `setting`, `negatives`, `ap`, `auc` and the number of `seeds`. With
            several seeds, `ap_std` and `auc_std` are the sample standard deviations.

        Raises:
            SettingError: For another `split`.
        """
        require_choice("split", split, ("test", "validation"))
        groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for run in self.runs:
            if run["split"] == split:
                row = {key: run[key] for key in (*_KEYS, *_METRICS)}
                groups.setdefault(tuple(run[key] for key in _KEYS), []).append(row)
        return [over_seeds(runs) | {"seeds": len(runs)} for runs in groups.values()]

    def to_frame(self, split: str = "test") -> pd.DataFrame:
        """`rows` as a DataFrame."""
        return pd.DataFrame(self.rows(split))

    def to_markdown(self, split: str = "test", *, digits: int = 3) -> str:
        """A table with a row for each model and setting, of means ± standard deviations."""
        header, *body = (
            [re.sub(r"([\\`*_{}\[\]|~$!#])", r"\\\1", cell) for cell in row]
            for row in self._cells(split, digits)
        )
        rule = ["---", "---", *["--:"] * (len(header) - 2)]
        text = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
        return text.replace("&", "&amp;").replace("<", "&lt;")

    def to_latex(self, split: str = "test", *, digits: int = 3) -> str:
        """The same table as a `tabular`, which needs the package `booktabs`."""
        cells = self._cells(split, digits)
        header, *body = (" & ".join(c.translate(_LATEX) for c in row) + r" \\" for row in cells)
        begin = r"\begin{tabular}{ll" + "r" * (len(cells[0]) - 2) + "}"
        lines = begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"
        return "\n".join(lines)

    def _cells(self, split: str, digits: int) -> list[list[str]]:
        """The header, then the rows. A name loses its line breaks and control characters."""
        rows = self.rows(split)
        table: dict[tuple[str, str], dict[str, str]] = {}
        for metric in _METRICS:
            for row in rows:
                value = with_deviation(row, metric, digits)
                text = value if isinstance(value, str) else f"{value:.{digits}f}"
                line = table.setdefault((row["name"], row["setting"]), {})
                line[f"{metric.upper()}, {row['negatives']}"] = text
        columns = list(dict.fromkeys(column for line in table.values() for column in line))
        body = [
            ["".join(c if c.isprintable() else " " for c in name), setting]
            + [line.get(column, "") for column in columns]
            for (name, setting), line in table.items()
        ]
        return [["Model", "Setting", *columns], *body]


def evaluate_links(
    model: Candidate | Callable[[int], Candidate],
    events: TemporalData | Events,
    *,
    name: str = "model",
    seeds: int | Sequence[int] = 1,
    update_every: int | None = None,
    strategy: str | Preset | Mapping[str, Any] = "default",
    held_out: float = 0.1,
    test_batch_size: int = 200,
    periods: int = 30,
    epochs: int = EPOCHS,
    progress: Progress = silent,
    **settings: Any,
) -> LinkResult:
    """AP and AUC under random, historical and inductive negatives, on all links and on new nodes'.

    For each seed, a copy of the untrained `model` is fitted on the first 70% of the events, less
    those of the held-out nodes. It then follows the validation and the test events, 15% each.
    The built-in `edgebank` runs as in published tables, with the best of its four memories.

    Args:
        model: A model, a wrapper whose settings are then used, or a function from a seed to
            either. Only a function gives each seed its own initial weights.
        events: The whole stream.
        name: What the result calls the model.
        seeds: The seeds of training, or how many. The split and the negatives never change.
        update_every: Also report the model when it is updated after every so many events. Those
            rows are named `NAME, updated online`, and the others have frozen weights.
        strategy: How it is updated: a preset's name, or a `Preset`.
        held_out: The share of nodes to keep out of training.
        test_batch_size: Negatives are drawn and figures averaged by batches of this many links.
            A model that cannot look back, such as TGN, also observes the events in such batches.
        periods: Periods that `fit` cuts the training events into.
        epochs: Epochs of `fit`.
        progress: Called with `(stage, done, total)`.
        **settings: Options of `OnlineMetaWrapper`, such as `negatives="historical"` to train
            against hard negatives. Here `loss="bce"` and `advance="event"` are the defaults.

    Returns:
        The figures of every seed, with their means as a DataFrame, Markdown or LaTeX.

    Raises:
        EventError: If the events are too few to split.
        SettingError: For an option out of range, and for the strategy `retrain`.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:5000]
        >>> model = tgplug.models.build_model("edgebank", events)
        >>> evaluate_links(model, events, name="edgebank").to_frame().round(2).head(3)
               name       setting   negatives    ap   auc  seeds
        0  edgebank  transductive      random  0.66  0.68      1
        1  edgebank  transductive  historical  0.55  0.56      1
        2  edgebank  transductive   inductive  0.54  0.55      1
    """
    preset = as_preset(strategy)
    if preset.refits:
        raise SettingError(f"{preset.name} makes no updates. Choose another strategy.")
    if "seed" in settings:
        raise SettingError("Give seeds=[...] in place of seed=.")
    require_count("test_batch_size", test_batch_size)
    require_count("periods", periods)
    if update_every is not None:
        require_count("update_every", update_every)
    seeds = _seed_list(seeds)
    events = as_events(events).to(torch.device("cpu"))
    split = LinkSplit(events, held_out=held_out, batch_size=test_batch_size)
    runs = []
    for seed in seeds:
        online = _wrapped(model, {**preset.settings, **settings, "seed": seed}, split)
        if type(online.model) is EdgeBank:
            found = {name: _edgebank_figures(split, progress)}
        else:
            online.model.grow(max(events.num_nodes, online.model.num_nodes))
            count = min(periods, len(split.train))
            online.fit(split.train, periods=count, epochs=epochs, progress=progress)
            # The held-out nodes' events join the history after training, as in DyGLib.
            online.meta_steps = 0
            online.fit(split.past, periods=count, epochs=0)
            found = {name: _figures(online, split, None, progress)}
            if update_every is not None:
                found[f"{name}, updated online"] = _figures(online, split, update_every, progress)
        for label, figures in found.items():
            for trial, (ap, auc) in zip(split.trials, figures.tolist(), strict=True):
                about = {key: getattr(trial, key) for key in ("split", "setting", "negatives")}
                runs.append({"name": label, "seed": seed, **about, "ap": ap, "auc": auc})
        progress("seeds", seeds.index(seed) + 1, len(seeds))
    return LinkResult(runs)


def _seed_list(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Sequence):
        require_count("seeds", seeds)
        return list(range(seeds))
    if not seeds or len(set(seeds)) < len(seeds):
        raise SettingError(f"seeds must be a count, or one or more different seeds, not {seeds!r}.")
    for seed in seeds:
        require_count("Each seed", seed, least=0)
    return list(seeds)


def _wrapped(
    model: Candidate | Callable[[int], Candidate], settings: Mapping[str, Any], split: LinkSplit
) -> OnlineMetaWrapper:
    """A wrapper around a copy of the model for `settings["seed"]`."""
    made: Any = model
    if callable(made) and not isinstance(made, torch.nn.Module):
        with seeded(torch.device("cpu"), settings["seed"], "model"):
            made = made(settings["seed"])
    if isinstance(made, OnlineMetaWrapper):
        settings = {**made.options, **settings}
        made = made.model
    online = wrapped_copy(made, {**_TRAINING, **settings})
    reached = online.history_model.last_time
    has_seen_more = reached is not None and reached >= split.stream.t[0].item()
    if has_seen_more and trainable(online.history_model):
        warnings.warn(
            "The model has observed events beyond the training split. If it was trained on them, "
            "the figures are too good. Pass an untrained model.",
            stacklevel=3,
        )
    return online


def _figures(
    online: OnlineMetaWrapper, split: LinkSplit, update_every: int | None, progress: Progress
) -> Tensor:
    """AP and AUC [trials, 2]. Without `update_every`, the wrapper stays as it is."""
    model = online.history_model
    stream = model.validate(split.stream)
    scores = []
    for period in split_chunks(stream, update_every or len(stream)):
        with model.transaction(period.nodes, commit=False):
            for chunk in split_chunks(period, split.batch_size):
                # A model that looks back hides each link's future by itself.
                if model.looks_back:
                    model.append(chunk)
                for pairs in split.to_score(chunk, progress):
                    query = pairs.picked(model.query_attributes)
                    scores.append(online.score(pairs.src, pairs.dst, pairs.t, **query))
                if not model.looks_back:
                    model.append(chunk)
        if update_every:
            online.update(period)
    return split.figures(torch.cat(scores).unsqueeze(1)).squeeze(2)


def _edgebank_figures(split: LinkSplit, progress: Progress) -> Tensor:
    """In each trial, those of the memory with the best AP. That flatters it, as DyGLib does."""
    events = Events.cat([split.train, split.stream])
    t = (events.t - events.t[0]).double()
    pairs, pair = pair_key(events.src, events.dst).unique(return_inverse=True)
    # All four memories follow from each pair's count, and its first and last time.
    first = reduce_by(pair, t, len(pairs), "amin")
    count, last = t.new_zeros(2, len(pairs))
    seen = 0
    scores = []
    for past, chunk in pairwise([split.train, *split_chunks(split.stream, split.batch_size)]):
        new = slice(seen, seen + len(past))
        seen = new.stop
        count.index_add_(0, pair[new], torch.ones_like(t[new]))
        last.scatter_reduce_(0, pair[new], t[new], "amax")
        distinct = (count > 0).sum()
        mean_gap = ((last - first) / (count - 1)).where(count > 1, 0).sum() / distinct
        window_start = t[int((1 - _EDGEBANK_WINDOW) * (seen - 1))]
        for asked in split.to_score(chunk, progress):
            place, found = find(pairs, pair_key(asked.src, asked.dst))
            memories = [
                count[place] > 0,  # Every pair.
                last[place] >= window_start,  # The newest events' pairs.
                last[place] >= t[seen - 1] - mean_gap,  # Within the mean time between repeats.
                count[place] >= seen / distinct,  # Those that are more frequent than the mean.
            ]
            scores.append(torch.stack(memories, dim=1) & (found & memories[0]).unsqueeze(1))
    figures = split.figures(torch.cat(scores))
    return figures.take_along_dim(figures[:, :1].argmax(2, keepdim=True), dim=2).squeeze(2)


def precision_and_auc(true: Tensor, false: Tensor) -> Tensor:
    """[2, M] for the scores [P, M] of true and false links, with scikit-learn's rules for ties.

    A score that is NaN counts as the worst that it could be.
    """
    true = true.nan_to_num(-torch.inf).T.contiguous().sort().values
    false = false.nan_to_num(torch.inf).T.contiguous().sort().values
    below = torch.searchsorted(false, true).double()
    not_above = torch.searchsorted(false, true, right=True)
    hits = true.size(1) - torch.searchsorted(true, true)
    precision = hits / (hits + false.size(1) - below)
    return torch.stack([precision.mean(1), (below + not_above).mean(1) / (2 * false.size(1))])


class Trial(NamedTuple):
    """One figure's links: `rows` [P] of the stream, and the `pair_key` [P] of each one's rival."""

    split: str
    setting: str
    negatives: str
    rows: Tensor
    rivals: Tensor


class LinkSplit:
    """The same for every model and seed, so that their figures differ by the models alone.

    `past` is the first 70% of the events, which are on the CPU, and `train` is `past` without the
    events of the held-out nodes. `stream` is the validation events, then the test events.
    """

    def __init__(self, events: Events, *, held_out: float, batch_size: int) -> None:
        if not 0 <= held_out < 1:
            raise SettingError(f"held_out must be a share from 0 to below 1, not {held_out!r}.")
        past, validation, test = tgb_split(events)
        self.past = past
        self.batch_size = batch_size
        self.stream = stream = events[len(past) :]
        # A share of all nodes, drawn from those that are active after training.
        active = stream.nodes.unique().tolist()
        count = min(int(held_out * len(events.nodes.unique())), len(active))
        hidden = torch.tensor(random.Random(_HELD_OUT_SEED).sample(active, count), dtype=torch.long)
        self.train = train = past[~(torch.isin(past.src, hidden) | torch.isin(past.dst, hidden))]
        if not len(train):
            raise EventError(
                f"Every training event touches one of the {len(hidden)} held-out nodes. "
                "Lower held_out (--held-out), or give more events."
            )
        is_new = ~(torch.isin(stream.src, train.nodes) & torch.isin(stream.dst, train.nodes))
        is_target = MaskedEvents.whole(stream).kept
        is_test = stream.t >= test.t[0]
        known = {"validation": past.t[-1], "test": validation.t[-1]}
        self.trials: list[Trial] = []
        for split, inside in (("validation", ~is_test), ("test", is_test)):
            # Among new nodes, the negatives come from the links under test and from no others.
            pools = {"transductive": events, "inductive": stream[inside & is_new]}
            for setting, counts in zip(pools, (inside, inside & is_new), strict=True):
                if not len(rows := where_set(counts & is_target)):
                    continue
                pool = _Pool(pools[setting], known[split])
                for kind in NEGATIVES:
                    with seeded(torch.device("cpu"), "rivals", split, setting, kind):
                        rivals = torch.cat(list(pool.rivals(kind, stream[rows], batch_size)))
                    self.trials.append(Trial(split, setting, kind, rows, rivals))
        if not any(trial.split == "test" for trial in self.trials):
            raise EventError("No test event has a weight above 0, so there is no link to predict.")
        # All that is scored: the true pairs and each trial's rivals, in the order of their links.
        links = torch.cat([torch.arange(len(stream)), *(trial.rows for trial in self.trials)])
        pairs = torch.cat([pair_key(stream.src, stream.dst), *(t.rivals for t in self.trials)])
        self._links, self._order = links.sort(stable=True)
        self._pairs = pairs[self._order]
        self._times = stream.t[self._links]

    def to_score(self, chunk: Events, progress: Progress) -> Iterator[Events]:
        """In blocks, the links of a `chunk` of the stream, and each again with its rivals' ends."""
        first = int(torch.searchsorted(self._times, chunk.t[0].cpu()))
        end = int(torch.searchsorted(self._times, chunk.t[-1].cpu(), right=True))
        for block in torch.arange(first, end).split(_PAIRS_AT_ONCE):
            src, dst = split_key(self._pairs[block])
            yield replace(self.stream[self._links[block]], src=src, dst=dst)
        progress("scoring", int(self._links[end - 1]) + 1, len(self.stream))

    def figures(self, scores: Tensor) -> Tensor:
        """AP and AUC [trials, 2, M], as means over batches, from M `scores` of all `to_score`."""
        sizes = [len(self.stream), *(len(trial.rows) for trial in self.trials)]
        true, *false = scores.cpu().double()[self._order.argsort()].split(sizes)
        figures = []
        for trial, rivals in zip(self.trials, false, strict=True):
            batches = true[trial.rows].split(self.batch_size), rivals.split(self.batch_size)
            figures.append(torch.stack(list(map(precision_and_auc, *batches))).mean(0))
        return torch.stack(figures)


class _Pool:
    """Draws false pairs out of `events`, as Poursafaei et al. (2022) define them."""

    def __init__(self, events: Events, known_until: Tensor) -> None:
        self.t = events.t.contiguous()
        self.keys = pair_key(events.src, events.dst)
        self.sources = events.src.unique()
        self.destinations = events.dst.unique()
        pairs, pair = self.keys.unique(return_inverse=True)
        first = reduce_by(pair, torch.arange(len(events)), len(pairs), "amin").sort().values
        self.pairs = self.keys[first]
        self.first_times = self.t[first]
        self.known = int(torch.searchsorted(self.first_times, known_until, right=True))

    def rivals(self, kind: str, links: Events, batch_size: int) -> Iterator[Tensor]:
        """A `pair_key` for each of `links`, batch by batch."""
        if kind == "random":
            yield pair_key(links.src, _any_of(self.destinations, len(links)))
            return
        for t in links.t.split(batch_size):
            start = torch.searchsorted(self.t, t[0])
            end = torch.searchsorted(self.t, t[-1], right=True)
            current = self.keys[start:end].unique()
            met = int(torch.searchsorted(self.first_times, t[0]))
            earlier = self.pairs[self.known if kind == "inductive" else 0 : met]
            # Enough for the batch once its own pairs are gone, without shuffling the whole pool.
            wanted = min(len(t) + len(current), len(earlier))
            picker = random.Random(int(torch.randint(2**62, ())))
            drawn = earlier[picker.sample(range(len(earlier)), wanted)]
            drawn = drawn[~torch.isin(drawn, current)][: len(t)]
            yield torch.cat([self._random_pairs(len(t) - len(drawn), current), drawn])

    def _random_pairs(self, count: int, current: Tensor) -> Tensor:
        """Pairs outside `current`, or any pairs if there is none outside it."""
        found = current[:0]
        is_full = len(current) == len(self.sources) * len(self.destinations)
        while len(found) < count:
            pairs = pair_key(_any_of(self.sources, count), _any_of(self.destinations, count))
            found = torch.cat([found, pairs if is_full else pairs[~torch.isin(pairs, current)]])
        return found[:count]


def _any_of(ids: Tensor, count: int) -> Tensor:
    return ids[torch.randint(len(ids), (count,))]
