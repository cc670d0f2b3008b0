"""Localised temporal graph discrepancy optimisation (N-ForGOT, Section 4.2).

It compares the temporal Weisfeiler-Leman subtrees (Eq. 5–6) of two tasks' nodes by unbiased
estimates of their squared maximum mean discrepancy (MMD), which may be negative. The kernel is the
mean of five Gaussians `exp(-‖a - b‖² / γ)`, with `γ` from a quarter to four times one bandwidth.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tgplug._common import making_state, require_choice, require_count, require_number
from tgplug.continual.inference import or_now, reading
from tgplug.continual.losses import ResizableBuffers
from tgplug.core import HistoryModel, TemporalModel, with_history
from tgplug.core.history_model import query_nodes
from tgplug.errors import EventError, ModelError, SettingError

MEDIAN_ROWS = 256
# Work goes in blocks that stay in the processor's cache.
BLOCK_ROWS = 512

TimeEncoder = Callable[[Tensor], Tensor]
TIME_DIM = 8
NEIGHBORS = 5
CACHE_SIZE = 1024


def linear_mmd(x: Tensor, y: Tensor, *, bandwidth: float | None = None) -> Tensor:
    """N-ForGOT's Definition 3: rows `2i` and `2i + 1` of `x` meet the same two rows of `y`.

    The rows must be in random order; the longer sample's surplus is not used.

    Args:
        x: `[m, D]`.
        y: `[n, D]`.
        bandwidth: By default the median of the squared distances used, with no gradient.

    Returns:
        A scalar, zero if either sample has fewer than two rows.

    Example:
        >>> x = torch.linspace(0, 1, 8).unsqueeze(1)
        >>> bool(linear_mmd(x, x + 5) > linear_mmd(x, x))
        True
    """
    x, y = _samples(x, y, bandwidth)
    pairs = min(len(x), len(y)) // 2
    if not pairs:
        return x[:0].sum()
    blocks = (s[: 2 * pairs].unflatten(0, (pairs, 2)).split(BLOCK_ROWS) for s in (x, y))
    distances = torch.cat([_pair_distances(*block) for block in zip(*blocks, strict=True)], dim=1)
    same, across = _kernel(distances, bandwidth or _median(distances)).sum(dim=(1, 2))
    return (same - across) / pairs


def quadratic_mmd(x: Tensor, y: Tensor, *, bandwidth: float | None = None) -> Tensor:
    """N-ForGOT's Definition 5, over all pairs of rows: less noise, in quadratic time.

    Args:
        x: `[m, D]`.
        y: `[n, D]`.
        bandwidth: By default the median squared distance between rows (up to 256 of each
            sample), with no gradient.

    Returns:
        A scalar, zero if either sample has fewer than two rows.

    Example:
        >>> x = torch.linspace(0, 1, 8).unsqueeze(1)
        >>> bool(quadratic_mmd(x, x + 5) > quadratic_mmd(x, x))
        True
    """
    x, y = _samples(x, y, bandwidth)
    if min(len(x), len(y)) < 2:
        return x[:0].sum()
    # Distances come from a matrix product, which loses digits far from the origin.
    centre = x.detach().mean(dim=0)
    x = x - centre
    y = y - centre
    few = torch.cat([s.detach()[:: -(-len(s) // MEDIAN_ROWS)] for s in (x, y)])
    gamma = bandwidth or _median(torch.pdist(few).square())

    def total(a: Tensor, b: Tensor) -> Tensor:
        tiles = itertools.product(a.split(BLOCK_ROWS), b.split(BLOCK_ROWS))
        return torch.stack([_kernel(_squared_distances(*t), gamma).sum() for t in tiles]).sum()

    # A row's kernel with itself is 1, and takes no part.
    within = [(total(s, s) - len(s)) / (len(s) * (len(s) - 1)) for s in (x, y)]
    return within[0] + within[1] - 2 * total(x, y) / (len(x) * len(y))


ESTIMATORS = {"linear": linear_mmd, "quadratic": quadratic_mmd}


def _pair_distances(x: Tensor, y: Tensor) -> Tensor:
    """[2, P, 2] from pairs [P, 2, D]: the two distances within a sample, then the two across."""
    within = torch.cat([_squared_norm(sample.diff(dim=1)) for sample in (x, y)], dim=1)
    return torch.stack([within, _squared_norm(x - y.flip(1))])


def _kernel(squared_distances: Tensor, bandwidth: Tensor | float) -> Tensor:
    # Halving γ squares a Gaussian, so one exponential serves all five.
    total = term = torch.exp(squared_distances / (-4 * bandwidth))
    for _ in range(4):
        term = term * term
        total = total + term
    return total / 5


def _median(squared_distances: Tensor) -> Tensor:
    """The median of the distances above zero, so that repeated rows cannot make it zero."""
    values = squared_distances.detach()
    return values.masked_fill(values == 0, torch.nan).nanmedian().nan_to_num(1.0)


def _squared_norm(rows: Tensor) -> Tensor:
    return (rows * rows).sum(dim=-1)


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        norms = _squared_norm(a)[:, None] + _squared_norm(b)
        return torch.addmm(norms, a, b.T, alpha=-2).clamp_min(0)


def _samples(x: Tensor, y: Tensor, bandwidth: float | None) -> tuple[Tensor, Tensor]:
    if bandwidth is not None:
        require_number("bandwidth", bandwidth)
    if x.dim() != 2 or y.dim() != 2 or x.size(1) != y.size(1):
        raise EventError(
            f"The samples must be [m, D] and [n, D], not {list(x.shape)} and {list(y.shape)}."
        )
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    return x.to(dtype), y.to(dtype)


def encode_gaps(gaps: Tensor) -> Tensor:
    """Φ [E, 8]: fixed cosines of the logarithm of `gaps` [E], so that any unit of time works."""
    frequency = torch.logspace(-1, 0, TIME_DIM, dtype=gaps.dtype, device=gaps.device)
    return torch.cos(gaps.log1p().unsqueeze(1) * frequency)


def subtree_features(
    model: HistoryModel,
    nodes: Tensor,
    t: Tensor | None,
    layers: Sequence[Tensor],
    *,
    num_neighbors: int = NEIGHBORS,
    time_encoder: TimeEncoder = encode_gaps,
) -> list[Tensor]:
    """`layers[n]` [B, D_n] joined to the mean Φ of the ages of the events within `n` hops.

    Ages count back from the root's time `t` [B or 1]. Depth 0 has no events, and so no time part;
    a node with no events has zeros.
    """
    features = [layers[0]]
    rows = len(nodes)
    now = or_now(model, t).expand(rows).unsqueeze(1)
    frontier = nodes.unsqueeze(1)
    before = now
    alive = torch.ones_like(frontier, dtype=torch.bool)
    total = count = torch.zeros((), device=nodes.device)
    for layer in layers[1:]:
        found = model.history.neighbors(frontier, before, num_neighbors)
        alive = (found.mask & alive.unsqueeze(2)).flatten(1)
        frontier = found.n_id.flatten(1)
        before = found.t.flatten(1)
        gaps = (model.clock.gap(now, before) * alive).to(model.dtype)
        codes = time_encoder(gaps.flatten()).unflatten(0, gaps.shape)
        total = total + (codes * alive.unsqueeze(2)).sum(dim=1)
        count = count + alive.sum(dim=1, keepdim=True)
        features.append(torch.cat([layer, total / count.clamp(min=1)], dim=1))
    return features


class LTDOLoss(ResizableBuffers):
    """A penalty on the shift between this task's subtree features and the last task's.

    It is Eq. 7: the MMD between a batch and a batch of the last task, summed over depths. Until
    the first `end_task` it is zero. The estimate is unbiased, so it may be negative.

    On plain tensors, make it without a model and give it the features of each depth:
    `ltdo([x, z])` and `ltdo.end_task([x, z])`. With a model, give it nodes, and it adds the timing
    of their events to those features (Eq. 6).

    Args:
        model: A `TemporalModel` being trained. It is borrowed, and no part of `state_dict()`.
        estimator: `"linear"` (Definition 3) or `"quadratic"` (Definition 5).
        cache_size: How many of the last task's nodes are kept, evenly spaced.
        reembed: Keep those nodes' ids, not their features, and embed them again for each batch.
            Both sides then get a gradient, at the cost of one more forward pass.
        num_neighbors: Newest events per node and hop in the time features.
        time_encoder: Φ of Eq. 6, from gaps `[E]` to `[E, T]`. By default, fixed cosines.
        seed: Seed of the pairing.

    Raises:
        SettingError: If a setting is out of range, or needs a model and there is none.

    Example:
        >>> ltdo, z = LTDOLoss(estimator="quadratic"), torch.linspace(0, 1, 200).view(100, 2)
        >>> ltdo.end_task([z])
        >>> bool(ltdo([z + 1]) > 0.5 > 0.01 > ltdo([z]))
        True
    """

    cache: Tensor
    cached_nodes: Tensor

    def __init__(
        self,
        model: TemporalModel | None = None,
        *,
        estimator: Literal["linear", "quadratic"] = "linear",
        cache_size: int = CACHE_SIZE,
        reembed: bool = False,
        num_neighbors: int = NEIGHBORS,
        time_encoder: TimeEncoder | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_choice("estimator", estimator, ESTIMATORS)
        require_count("cache_size", cache_size, least=2)
        require_count("num_neighbors", num_neighbors)
        require_count("seed", seed, least=0)
        self.estimator = estimator
        self.cache_size = cache_size
        self.reembed = reembed
        self.num_neighbors = num_neighbors
        self.seed = seed
        if model is None and (reembed or time_encoder is not None):
            raise SettingError("reembed and time_encoder need a model: LTDOLoss(model, ...).")
        history_model = None if model is None else with_history(model)
        # In a tuple, so that `parameters()` and `state_dict()` skip them.
        self._borrowed = history_model, time_encoder or encode_gaps
        device = "cpu" if history_model is None else history_model.device
        self.register_buffer("cache", torch.zeros(0, 0, device=device))
        self.register_buffer("cached_nodes", torch.zeros(0, dtype=torch.long, device=device))
        self._calls = 0

    def forward(
        self,
        nodes: Tensor | Sequence[Tensor],
        layers: Sequence[Tensor] | None = None,
        t: Any = None,
        *,
        batch: int | None = None,
    ) -> Tensor:
        """The penalty of one batch: `ltdo([x, z])`, or with a model `ltdo(nodes, layers, t)`.

        Args:
            nodes: The batch's features at each depth, a list of `[B, D_l]`; or its nodes `[B]`.
            layers: With nodes, what `model.layers(nodes, t)` has just returned.
            t: The times of that call; `None` is just after everything observed.
            batch: The batch's number in its epoch. Batch `i` meets batch `i` of the kept nodes,
                cycling. By default, calls in train mode are counted.

        Returns:
            A scalar.

        Raises:
            EventError: If the features are not shaped as the last task's were.
        """
        current = []
        if layers is None:
            layers = current = _depths(nodes)
        elif isinstance(layers, Tensor) or {len(depth) for depth in layers} != {len(nodes)}:
            raise EventError(
                f"layers must be the list from model.layers(nodes, t), of {len(nodes)} rows each."
            )
        rows = len(layers[0])
        kept = len(self.cached_nodes) or len(self.cache)
        size = min(rows, kept)
        if size < 2:
            return layers[-1][:0].sum()
        current = current or self._features(nodes, t, layers)
        self.cache = self.cache.to(current[-1].device)
        # Neighbouring rows are often neighbouring events, and the pairs must be independent.
        generator = torch.Generator(device="cpu").manual_seed(hash((self.seed, self._calls)))
        ours, theirs = (
            torch.randperm(count, generator=generator, device="cpu").to(self.cache.device)
            for count in (rows, size)
        )
        first = (self._calls if batch is None else batch) * size
        previous = self._kept((first + theirs) % kept, [depth.size(1) for depth in current])
        mmd = ESTIMATORS[self.estimator]
        terms = [mmd(x.index_select(0, ours), y) for x, y in zip(current, previous, strict=True)]
        self._calls += self.training
        return torch.stack(terms).sum()

    @making_state()
    def end_task(self, nodes: Tensor | Sequence[Tensor], t: Any = None) -> None:
        """Keep a sample of this task, in place of the last one's.

        Args:
            nodes: The features at each depth, a list of `[N, D_l]`, of the task's training nodes
                in the order of its batches; or, with a model, those nodes `[N]`.
            t: With nodes, the times at which to embed them; `None` is just after everything.

        Raises:
            EventError: If there is no row to keep.
        """
        model, _ = self._borrowed
        kept = self.cached_nodes.new_zeros(0)
        if model is None or (_is_features(nodes) and not self.reembed):
            depths = [evenly_spaced(depth.detach(), self.cache_size) for depth in _depths(nodes)]
        else:
            nodes = query_nodes(nodes, "nodes", model.num_nodes, model.device)
            t = model.read_times(t, len(nodes)).expand(len(nodes))
            nodes, t = (evenly_spaced(column, self.cache_size) for column in (nodes, t))
            kept = nodes if self.reembed else kept
            with reading(model):
                depths = [self.cache.new_zeros(0, 0)] if self.reembed else self._features(nodes, t)
        self.cache = torch.cat(depths, dim=1)
        self.cached_nodes = kept
        self._calls = 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._calls, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._calls = int(state)

    def _features(self, nodes: Any, t: Any, layers: Sequence[Tensor] = ()) -> list[Tensor]:
        """The subtree features of `nodes`. Without their `layers`, the model is run for them."""
        model, encode = self._borrowed
        if model is None:
            raise ModelError("This LTDOLoss has no model, so give it features alone: ltdo([x, z]).")
        layers = layers or model.layers(nodes, t)
        nodes = query_nodes(nodes, "nodes", model.id_limit, model.device)
        t = model.read_times(t, len(nodes))
        return subtree_features(
            model, nodes, t, layers, num_neighbors=self.num_neighbors, time_encoder=encode
        )

    def _kept(self, rows: Tensor, widths: list[int]) -> Sequence[Tensor]:
        if len(self.cached_nodes):
            features = torch.cat(self._features(self.cached_nodes[rows], None), dim=1)
        else:
            features = self.cache.index_select(0, rows)
        if features.size(1) != sum(widths):
            raise EventError(
                f"layers gives {sum(widths)} subtree features, and the last task had "
                f"{features.size(1)}. Pass the whole list from model.layers(nodes, t), or the same "
                "depths as to end_task."
            )
        return features.split(widths, dim=1)


def evenly_spaced(rows: Tensor, most: int) -> Tensor:
    if not len(rows):
        raise EventError("The task has no node to keep.")
    size = min(len(rows), most)
    return rows[torch.arange(size, device=rows.device) * len(rows) // size]


def _is_features(given: Any) -> bool:
    depths = given if isinstance(given, list | tuple) else [given]
    return bool(depths) and all(isinstance(d, Tensor) and d.dim() == 2 for d in depths)


def _depths(given: Any) -> list[Tensor]:
    """Checked features [B, D_l], from a list of them or from one."""
    depths = list(given) if isinstance(given, list | tuple) else [given]
    if not _is_features(given) or len({len(depth) for depth in depths}) != 1:
        raise EventError(
            "Pass a list of [B, D] tensors with the same rows, as in ltdo([x[batch], z]). To pass "
            "nodes, make it with LTDOLoss(model) and call ltdo(nodes, model.layers(nodes))."
        )
    return depths
