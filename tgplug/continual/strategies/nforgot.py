"""N-ForGOT's Eq. 9 as a strategy, and the references that its paper measures it against.

Those are joint training, EWC, TWP, LwF and ER-GNN. All add to `Finetune`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from tgplug._common import mode, without_cudnn
from tgplug.continual.inference import When, embed, reading
from tgplug.continual.labels import KnownLabels
from tgplug.continual.losses.ltdo import CACHE_SIZE, LTDOLoss, evenly_spaced, subtree_features
from tgplug.continual.losses.ticr import (
    CONNECTIVITY,
    TEMPERATURE,
    boundary_loss,
    connectivity_loss,
    merge_prototypes,
)
from tgplug.continual.strategies.analytic import Analytic, RunningSums, ridge_logits
from tgplug.continual.strategies.finetune import Batch, Finetune, Penalty, Student, teacher_outputs
from tgplug.continual.strategy import Count, CountOrZero, NonNegative, Positive, Task
from tgplug.core import HistoryModel, State
from tgplug.graph.ragged import rank_in_group, where_set
from tgplug.storage import prefixed, section

DRIFT_ROWS = 8192

FISHER_BATCHES = 32
FISHER_BATCH_SIZE = 16
STAND_IN_NEIGHBORS = 5
_DIVISIONS = ("div", "divide", "true_divide", "__truediv__")


@dataclass(frozen=True, kw_only=True)
class NForgot(Finetune):
    """N-ForGOT's Eq. 9: the cross-entropy, plus `alpha` times TICR, plus `beta` times LTDO.

    Args:
        alpha: The weight of TICR. At 0, a module is off and stores nothing.
        beta: The weight of LTDO.
        temperature: See `TICRRegularizer`.
        connectivity: See `TICRRegularizer`.
        estimator: See `LTDOLoss`.
        cache_size: See `LTDOLoss`. The other settings are those of `Finetune`.

    Example:
        >>> NForgot(beta=0).alpha
        1.0
    """

    lr: NonNegative = 3e-4
    alpha: NonNegative = 1.0
    beta: NonNegative = 1.0
    temperature: Positive = TEMPERATURE
    connectivity: NonNegative = CONNECTIVITY
    estimator: Literal["linear", "quadratic"] = "linear"
    cache_size: int = CACHE_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        self._ltdo()  # It checks its own settings.

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        terms = []
        if self.alpha:
            terms.append(self._ticr_term(student, state, task))
        if self.beta:
            ltdo = self._ltdo().to(task.y.device)
            ltdo.load_state_dict(section("ltdo", state))
            features = partial(subtree_features, student.model)
            terms.append(lambda b: self.beta * ltdo(features(b.nodes, b.t, b.layers)))
        return terms

    def remember(self, student: Student, state: State, task: Task) -> State:
        kept = {}
        if self.alpha:
            z = student.read(task.labels)
            earlier = state.get("ticr/prototypes", z[:0]), state.get("ticr/counts", task.y[:0])
            kept["ticr/prototypes"], kept["ticr/counts"] = merge_prototypes(*earlier, z, task.y)
        if self.beta:
            # In random order, as the next task's batches will be.
            order = torch.randperm(len(task.nodes), device=task.nodes.device)
            sample = task.labels[evenly_spaced(order, self.cache_size)]
            ltdo = self._ltdo()
            with reading(student):
                layers = student.layers(sample.nodes, sample.t)
                ltdo.end_task(subtree_features(student.model, sample.nodes, sample.t, layers))
            kept |= prefixed("ltdo", ltdo.state_dict()) | {"cached_nodes": sample.nodes}
        return kept

    def forget(self, nodes: Tensor, state: State) -> State:
        state = super().forget(nodes, state)
        if "ltdo/cache" not in state:
            return state
        # Before format 3, the cache did not say whose rows it held, so all of them have to go.
        cached = state.get("cached_nodes", nodes[:0])
        others = where_set(~torch.isin(cached, nodes))
        return state | {"ltdo/cache": state["ltdo/cache"][others], "cached_nodes": cached[others]}

    def _ticr_term(self, student: Student, state: State, task: Task) -> Penalty:
        teacher_z, targets = teacher_outputs(student, state, task)
        new = task.y.masked_fill(task.y < task.num_old, -1)
        prototypes = state["ticr/prototypes"]

        def ticr(batch: Batch) -> Tensor:
            rows = batch.rows
            boundaries = boundary_loss(batch.logits, targets[rows], temperature=self.temperature)
            distances = connectivity_loss(batch.layers[-1], teacher_z[rows], new[rows], prototypes)
            return self.alpha * (boundaries + self.connectivity * distances)

        return ticr

    def _ltdo(self) -> LTDOLoss:
        return LTDOLoss(estimator=self.estimator, cache_size=self.cache_size)


@dataclass(frozen=True, kw_only=True)
class Rebalanced(NForgot):
    """Trains the encoder as N-ForGOT does, and predicts with `Analytic`'s head.

    The old classes' sums describe the old encoder. So after each task they are carried along an
    affine map from old features to new ones, fitted on that task's nodes. With `votes` the labels
    are kept anyway, so the head is fitted anew on all of them.

    Args:
        ridge: See `Analytic`.
        hops: See `Analytic`.
        num_neighbors: See `Analytic`. The other settings are those of `NForgot`.

    Example:
        >>> Rebalanced(alpha=0, beta=0).hops
        2
    """

    lr: NonNegative = 1e-3
    ridge: Positive = Analytic.ridge
    hops: CountOrZero = Analytic.hops
    num_neighbors: Count = Analytic.num_neighbors

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        analytic = self._analytic()
        earlier = section("training", state)
        probes = task.labels.few(DRIFT_ROWS)
        if earlier and not (old := Student(model, earlier)).has_votes:
            before = old.read(probes, partial(analytic.features, model, state, old.embed))
        trained = super().learn(model, earlier, task)
        new = Student(model, trained)
        state = state or analytic.basis(model, task, new.embed)
        features = partial(analytic.features, model, state, new.embed)
        sums = section("sums", state)
        if new.has_votes:
            task = replace(task, nodes=new.known.nodes, y=new.known.y, t=new.known.t)
            sums = {}
        elif earlier:
            after = new.read(probes, features)
            sums = RunningSums(**sums).drifted(before, after, self.ridge)._asdict()
        return state | prefixed("training", trained) | analytic.solved(model, features, sums, task)

    def logits(self, model: HistoryModel, state: State, nodes: Tensor, t: When = None) -> Tensor:
        encode = Student(model, section("training", state)).embed
        return ridge_logits(state, self._analytic().features(model, state, encode, nodes, t))

    def forget(self, nodes: Tensor, state: State) -> State:
        return state | prefixed("training", NForgot().forget(nodes, section("training", state)))

    def _analytic(self) -> Analytic:
        return Analytic(
            ridge=self.ridge, hops=self.hops, num_neighbors=self.num_neighbors, structure=False
        )


@dataclass(frozen=True, kw_only=True)
class Joint(Finetune):
    """The upper reference: keeps every labelled node, and trains on them all at each task.

    Its settings are those of `Finetune`.

    Example:
        >>> Joint(epochs=20).epochs
        20
    """

    lr: NonNegative = 3e-4

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        train = task.labels.after(KnownLabels.from_state(state, "kept/"))
        val = task.val_labels.after(KnownLabels.from_state(state, "kept/val_"))
        seen = replace(task, nodes=train.nodes, y=train.y, t=train.t)
        seen = replace(seen, val_nodes=val.nodes, val_y=val.y, val_t=val.t)
        kept = train.to_state("kept/") | val.to_state("kept/val_")
        return super().learn(model, state, seen) | kept


@dataclass(frozen=True, kw_only=True)
class EWC(Finetune):
    """Elastic weight consolidation (Kirkpatrick et al. 2017), with one running Fisher diagonal.

    The anchor is the weights that the last task left, so only the diagonal is stored.

    Args:
        strength: The weight of the penalty. The other settings are those of `Finetune`.

    Example:
        >>> EWC(strength=10).strength
        10
    """

    lr: NonNegative = 1e-3
    strength: NonNegative = 30.0

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        weights = student.trainable()
        fisher = _stored_fisher(weights, state)
        anchored = [(w, w.detach().clone(), fisher[name]) for name, w in weights.items()]

        def stiffness(batch: Batch) -> Tensor:
            terms = [(f * (weight - anchor).square()).sum() for weight, anchor, f in anchored]
            return self.strength / 2 * torch.stack(terms).sum()

        return [stiffness]

    def remember(self, student: Student, state: State, task: Task) -> State:
        weights = student.trainable()
        fisher = _stored_fisher(weights, state)
        order = torch.randperm(len(task.nodes), device=task.nodes.device)
        batches = order.split(FISHER_BATCH_SIZE)[:FISHER_BATCHES]
        with mode(student, training=False), without_cudnn():
            for rows in batches:
                for value in self.sensitive(student, task.labels[rows]):
                    grads = torch.autograd.grad(value, [*weights.values()], materialize_grads=True)
                    for total, grad in zip(fisher.values(), grads, strict=True):
                        total += grad.detach().to_dense().square() / (len(rows) * len(batches))
        return prefixed("fisher", fisher)

    def sensitive(self, student: Student, labels: KnownLabels) -> Iterator[Tensor]:
        """Scalars of one batch. A weight is as important as their squared gradients are large."""
        logits = student(labels.nodes, labels.t).masked_fill(student.left_out, -torch.inf)
        # Under labels drawn from the model, the rows' gradients have mean zero and are
        # independent, so the square of their sum estimates the sum of their squares.
        drawn = logits.detach().softmax(dim=1).multinomial(1).squeeze(1)
        yield cross_entropy(logits, drawn, reduction="sum")


def _stored_fisher(weights: Mapping[str, Tensor], state: State) -> State:
    """The diagonal in `state`, with zeros for the rows that `weights` have gained."""
    fisher = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for name, values in section("fisher", state).items():
        if name in fisher:
            fisher[name][tuple(map(slice, values.shape))] = values
    return fisher


@dataclass(frozen=True, kw_only=True)
class TWP(EWC):
    """`EWC` that also holds the weights on which a node's attention to its neighbours depends.

    The attention is the first softmax that the model computes. If it computes none, or hides it in
    a fused kernel, the softmax over a node's newest neighbours of its embedding times the tanh of
    theirs stands in.

    Args:
        topology: The weight of the attention's squared gradient beside the Fisher information.
        sparsity: The weight of the L1 norm of the loss's gradient, which leaves weights free for
            later tasks. It needs second derivatives; at 0 a step costs what `EWC`'s does. The
            other settings are those of `EWC`.

    Example:
        >>> TWP(sparsity=0).topology
        1.0
    """

    topology: NonNegative = 1.0
    sparsity: NonNegative = 1e-3

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        with without_cudnn():
            return super().learn(model, state, task)

    def objectives(self, student: Student, task: Task) -> list[Penalty]:
        weights = list(student.trainable().values())

        def gradient_norm(batch: Batch) -> Tensor:
            loss = student.loss(batch.logits, batch.y)
            grads = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)
            dense = (grad for grad in grads if grad is not None and not grad.is_sparse)
            return self.sparsity * torch.stack([grad.abs().sum() for grad in dense]).sum()

        return [gradient_norm] if self.sparsity else []

    def sensitive(self, student: Student, labels: KnownLabels) -> Iterator[Tensor]:
        yield from super().sensitive(student, labels)
        if not self.topology:
            return
        with AttentionWatcher() as watcher:
            embed(student.model, labels.nodes, labels.t)
        attention = _stand_in(student, labels) if watcher.first is None else watcher.first
        if attention.requires_grad:  # It does not if the whole model is frozen.
            yield self.topology**0.5 * attention.square().sum()


def _stand_in(student: Student, labels: KnownLabels) -> Tensor:
    found = student.model.history.neighbors(labels.nodes, labels.t, STAND_IN_NEIGHBORS)
    nodes = torch.cat([labels.nodes.unsqueeze(1), found.n_id * found.mask], dim=1)
    t = None if labels.t is None else labels.t.repeat_interleave(nodes.size(1))
    z = student.embed(nodes.flatten(), t).unflatten(0, nodes.shape)
    scores = (z[:, :1] * z[:, 1:].tanh()).sum(dim=2)
    return scores.masked_fill(~found.mask, torch.finfo(z.dtype).min).softmax(dim=1) * found.mask


class AttentionWatcher(TorchFunctionMode):
    """Keeps as `first` the result of the first softmax that depends on a trainable weight.

    PyG's softmax over edges is no single operation, but an exponential divided by its sums.
    A fused kernel, such as `scaled_dot_product_attention`, shows nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first: Tensor | None = None
        self._exponential: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "exp":
            self._exponential = result
        elif self.first is None:
            found = result if name == "softmax" or self._normalises(name, args) else None
            found = result[1] if name == "multi_head_attention_forward" else found
            self.first = found if found is not None and found.requires_grad else None
        return result

    def _normalises(self, name: str, args: Any) -> bool:
        if name not in _DIVISIONS or len(args) < 2 or args[0] is not self._exponential:
            return False
        return isinstance(args[1], Tensor) and args[1].requires_grad and args[1].dim() > 0


@dataclass(frozen=True, kw_only=True)
class LwF(Finetune):
    """Learning without forgetting (Li and Hoiem 2016): distillation on the new task's nodes.

    Args:
        alpha: The weight of the distillation. The other settings are those of `Finetune`.
        temperature: What the old and the new logits are divided by.

    Example:
        >>> LwF(alpha=1).temperature
        2.0
    """

    lr: NonNegative = 3e-4
    alpha: NonNegative = 3.0
    temperature: Positive = TEMPERATURE

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        _, targets = teacher_outputs(student, state, task)
        distance = partial(boundary_loss, temperature=self.temperature)
        return [lambda batch: self.alpha * distance(batch.logits, targets[batch.rows])]


@dataclass(frozen=True, kw_only=True)
class ERGNN(Finetune):
    """ER-GNN (Zhou and Cao 2021): replays the nodes nearest to each class's mean embedding.

    Args:
        per_class: How many nodes of a class are kept. The other settings are those of `Finetune`.
        strength: The weight of their loss.

    Example:
        >>> ERGNN(per_class=50).per_class
        50
    """

    lr: NonNegative = 3e-4
    loss_over: Literal["task", "seen"] = "seen"
    per_class: Count = 20
    strength: NonNegative = 10.0

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        kept = KnownLabels.from_state(state, "kept/")

        def replay(batch: Batch) -> Tensor:
            drawn = kept[torch.randperm(len(kept), device=kept.y.device)[: self.batch_size]]
            return self.strength * cross_entropy(student(drawn.nodes, drawn.t), drawn.y)

        return [replay] if kept else []

    def remember(self, student: Student, state: State, task: Task) -> State:
        labels = task.labels.after(KnownLabels.from_state(state, "kept/"))
        return self.typical(student.read(labels), labels).to_state("kept/")

    def typical(self, z: Tensor, labels: KnownLabels) -> KnownLabels:
        """The `per_class` rows of each class whose embeddings `z` [N, D] are nearest its mean."""
        y = labels.y
        means, _ = merge_prototypes(z[:0], y[:0], z, y)
        nearest = (z - means[y]).norm(dim=1).argsort(stable=True)
        by_class = nearest[y[nearest].argsort(stable=True)]
        return labels[by_class[rank_in_group(y[by_class]) < self.per_class]]
