"""The standard link protocol (Poursafaei et al. 2022, DyGLib): one false pair per true link."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress, require_count, seeded, silent
from tgplug._defaults import EPOCHS
from tgplug.core import TemporalModel
from tgplug.errors import SettingError
from tgplug.evaluation.link_edgebank import EdgeBanks
from tgplug.evaluation.link_result import LinkResult
from tgplug.evaluation.link_scoring import measure
from tgplug.evaluation.link_split import LinkSplit
from tgplug.evaluation.online import wrapped_copy
from tgplug.graph import Events, as_events
from tgplug.graph.periods import split_chunks
from tgplug.models.heuristics import EdgeBank
from tgplug.online import OnlineMetaWrapper, Preset
from tgplug.online.settings import as_preset
from tgplug.online.weights.parameters import trainable

Candidate = TemporalModel | OnlineMetaWrapper
# Train as the protocol tests: each link at its own time, by itself against a false one.
_TRAINING = {"loss": "bce", "advance": "event", "meta_steps": 0}


def evaluate_links(
    model: Candidate | Callable[[int], Candidate],
    events: TemporalData | Events,
    *,
    name: str = "model",
    seeds: int | Sequence[int] = 1,
    update_every: int | None = None,
    strategy: str | Preset | Mapping[str, Any] = "tgonline",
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
            against hard negatives. Here `loss="bce"`, `advance="event"` and `meta_steps=0` are
            the defaults.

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
    seeds, events = _seed_list(seeds), as_events(events).to(torch.device("cpu"))
    split = LinkSplit.of(events, held_out=held_out, batch_size=test_batch_size)
    runs = []
    for seed in seeds:
        online = _wrapped(model, {**preset.settings, **settings, "seed": seed}, split)
        if type(online.model) is EdgeBank:
            found = {name: _edgebank_figures(split, test_batch_size, progress)}
        else:
            online.model.grow(max(events.num_nodes, online.model.num_nodes))
            _fit(online, split, min(periods, len(split.train)), epochs, progress)
            found = {name: _figures(online, split, test_batch_size, None, progress)}
            if update_every is not None:
                updated = _figures(online, split, test_batch_size, update_every, progress)
                found[f"{name}, updated online"] = updated
        for label, figures in found.items():
            for trial, (ap, auc) in zip(split.trials, figures.tolist(), strict=True):
                runs.append({"name": label, "seed": seed, **trial.about, "ap": ap, "auc": auc})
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
        made, settings = made.model, {**made.settings.given(), **settings}
    online = wrapped_copy(made, {**_TRAINING, **settings})
    reached = online.history_model.last_time
    if (
        reached is not None
        and reached >= split.stream.t[0].item()
        and trainable(online.history_model)
    ):
        warnings.warn(
            "The model has observed events beyond the training split. If it was trained on them, "
            "the figures are too good. Pass an untrained model.",
            stacklevel=3,
        )
    return online


def _fit(
    online: OnlineMetaWrapper, split: LinkSplit, periods: int, epochs: int, progress: Progress
) -> None:
    """Train without the held-out nodes, whose events then join the history, as in DyGLib."""
    online.fit(split.train, periods=periods, epochs=epochs, progress=progress)
    online.meta_steps = 0
    online.fit(split.past, periods=periods, epochs=0)


def _figures(
    online: OnlineMetaWrapper,
    split: LinkSplit,
    batch_size: int,
    update_every: int | None,
    progress: Progress,
) -> Tensor:
    """AP and AUC [trials, 2]. Without `update_every`, the wrapper stays as it is."""
    model = online.history_model
    stream = model.validate(split.stream)

    def chunks() -> Iterator[Events]:
        for period in split_chunks(stream, update_every or len(stream)):
            with model.transaction(period.nodes, commit=False):
                for chunk in split_chunks(period, batch_size):
                    # A model that looks back hides each link's future by itself.
                    if model.looks_back:
                        model.append(chunk)
                    yield chunk
                    if not model.looks_back:
                        model.append(chunk)
            if update_every:
                online.update(period)

    def score(src: Tensor, dst: Tensor, links: Events) -> Tensor:
        asked = {k: v for k, v in links.attributes.items() if k in model.query_attributes}
        return online.score(src, dst, links.t, **asked).unsqueeze(1)

    return measure(split, chunks(), score, batch_size, progress).squeeze(2)


def _edgebank_figures(split: LinkSplit, batch_size: int, progress: Progress) -> Tensor:
    """In each trial, those of the memory with the best AP. That flatters it, as DyGLib does."""
    banks = EdgeBanks(split.train, split.stream)
    figures = measure(split, banks.chunks(batch_size), banks.score, batch_size, progress)
    return figures.take_along_dim(figures[:, :1].argmax(2, keepdim=True), dim=2).squeeze(2)
