"""A seeded, synthetic open temporal graph, for trying things out with no download."""

import numpy as np

from tgplug._common import require_count
from tgplug.datasets.open_graph import OpenTemporalGraph, build_open_graph, sorted_events

FEATURES = 32
NOISE = 2.5
EVENTS_PER_NODE = 3
SAME_CLASS = 0.75
TASK_SECONDS = 30 * 86_400


def synthetic_open_graph(
    *, num_tasks: int = 4, classes_per_task: int = 3, nodes_per_class: int = 200, seed: int = 0
) -> OpenTemporalGraph:
    """Synthetic data: Gaussian classes that arrive month by month and link mostly to their own.

    Features alone are noisy, so a model has to use the graph. Figures measured on this stream say
    nothing about real data.

    Args:
        num_tasks: How many groups of classes arrive.
        classes_per_task: How many classes arrive at once.
        nodes_per_class: The size of each class.
        seed: Seed of the graph and its split.

    Returns:
        The graph, with its tasks and splits.

    Raises:
        SettingError: A count is not a whole number of at least 1.

    Example:
        >>> synthetic_open_graph(num_tasks=2, nodes_per_class=10).num_nodes
        60
    """
    require_count("num_tasks", num_tasks)
    require_count("classes_per_task", classes_per_task)
    require_count("nodes_per_class", nodes_per_class, least=2)
    random = np.random.default_rng([abs(seed), 2])
    num_classes = num_tasks * classes_per_task
    y = np.repeat(np.arange(num_classes), nodes_per_class)
    x = random.normal(size=(num_classes, FEATURES))[y]
    x += NOISE * random.normal(size=x.shape)
    src = np.repeat(np.arange(len(y)), EVENTS_PER_NODE)
    task = y[src] // classes_per_task
    arrived = random.integers((task + 1) * classes_per_task)
    other = np.where(random.random(len(src)) < SAME_CLASS, y[src], arrived)
    # A step of at least one within the class rules out self-loops.
    place = (src + random.integers(1, nodes_per_class, len(src))) % nodes_per_class
    t = task * TASK_SECONDS + random.integers(TASK_SECONDS, size=len(src))
    return build_open_graph(
        sorted_events(src, other * nodes_per_class + place, t),
        y,
        x=x / NOISE,
        tasks=np.arange(num_classes).reshape(num_tasks, -1).tolist(),
        seed=seed,
        name="synthetic",
    )
