"""TGB's node affinity task: rank all destinations by how much a node is about to use them."""

from collections.abc import Iterable
from contextlib import nullcontext
from statistics import fmean

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress, silent
from tgplug.core import HistoryModel, TemporalModel
from tgplug.core.history_model import pairs_at_once
from tgplug.errors import EventError
from tgplug.evaluation.tgb import model_to_stream, read_scores
from tgplug.graph.events import Events, split_chunks
from tgplug.online import OnlineMetaWrapper

Label = tuple[int, Tensor, Tensor]
_NDCG_AT = 10


def evaluate_affinity(
    model: TemporalModel | OnlineMetaWrapper,
    events: TemporalData | Events,
    labels: Iterable[Label],
    *,
    update_every: int | None = None,
    progress: Progress = silent,
) -> dict[str, float]:
    """Stream `events` through `model`, and take its link scores as affinities at each label's time.

    The model is asked after it has observed the events before that time. Afterwards it has
    observed all of `events`.

    Args:
        model: A model, or its wrapper, that has observed everything before `events`.
        events: The validation or the test events.
        labels: `(t, nodes, y)` in time order, as from `LinkDataset.affinities`. `y` `[n, C]` holds
            the true affinities of `nodes` `[n]` for the nodes `0 .. C - 1`.
        update_every: Update the wrapper after this many events, and before each label time.
        progress: Called with `(stage, done, total)`.

    Returns:
        `ndcg`: the NDCG@10 of TGB's `Evaluator`, averaged over the label times.

    Raises:
        EventError: There are no labels, or the events do not follow the model's history.
        SettingError: `update_every` is given without a wrapper.

    Example:
        >>> from tgplug.models import build_model
        >>> events = TemporalData(*torch.tensor([[2, 2], [1, 0], [10, 20]]))
        >>> labels = [(15, torch.tensor([2]), torch.tensor([[0.0, 1.0]]))]
        >>> evaluate_affinity(build_model("edgebank", events), events, labels)
        {'ndcg': 1.0}
    """
    history_model = model_to_stream(model, update_every)
    stream = history_model.validate(events)

    def advance(part: Events) -> None:
        for chunk in split_chunks(part, update_every or len(part)):
            if update_every and isinstance(model, OnlineMetaWrapper):
                model.update(chunk)
            else:
                history_model.append(chunk)

    figures = []
    done = 0
    with history_model.transaction(stream.nodes) if update_every is None else nullcontext():
        for t, nodes, y in labels:
            before = int(torch.searchsorted(stream.t.contiguous(), t))
            advance(stream[done:before])
            done = max(done, before)
            figures.append(_ndcg(y, _scores(history_model, t, nodes, y.size(1))))
            progress("ranking", done, len(stream))
        if not figures:
            raise EventError("There are no labels to evaluate.")
        advance(stream[done:])
    return {"ndcg": fmean(figures)}


def last_label_ndcg(earlier: Iterable[Label], labels: Iterable[Label], num_nodes: int) -> float:
    """The `ndcg` of the rule that repeats each node's previous label: TGB's persistent forecast.

    Example:
        >>> node, first, second = torch.tensor([0]), *torch.eye(2)[:, None]
        >>> round(last_label_ndcg([(1, node, first)], [(2, node, first), (3, node, second)], 1), 3)
        0.815
    """
    last = None
    figures = []
    for counts, part in ((False, earlier), (True, labels)):
        for _, nodes, y in part:
            last = y.new_zeros(num_nodes, y.size(1)) if last is None else last
            figures += [_ndcg(y, last[nodes])] if counts else []
            last[nodes] = y
    return fmean(figures)


def _scores(model: HistoryModel, t: int, nodes: Tensor, width: int) -> Tensor:
    destinations = torch.arange(width, device=model.device)
    parts = nodes.to(model.device).split(max(pairs_at_once(model) // width, 1))
    return torch.cat([read_scores(model, part, destinations[None], t) for part in parts])


def _ndcg(y: Tensor, scores: Tensor) -> float:
    from sklearn.metrics import ndcg_score  # Here, since it takes a second to import.

    # As in `evaluate_tgb`, NaN ranks last.
    finite = scores.double().nan_to_num(nan=-1e300, posinf=1e299, neginf=-1e299)
    return float(ndcg_score(y.cpu().numpy(), finite.cpu().numpy(), k=_NDCG_AT))
