"""Learn classes as they arrive, restart in between, and classify without a task id."""

import tempfile

import numpy as np

from tgplug import ContinualClassifier, datasets, models

graph = datasets.synthetic_open_graph(num_tasks=3, nodes_per_class=40)
labels = np.array([f"topic {name}" for name in graph.class_names])[graph.y]


def make_model():
    return models.build_model("tgat", graph.events, x=graph.x)  # or from_tgn, from_gnn


learner = ContinualClassifier(make_model())
with tempfile.TemporaryDirectory() as folder:
    for task in range(graph.num_tasks):
        train = graph.mask(task, "train").numpy()
        learner.learn_task(train, labels[train], graph.task_events(task))

        learner.save(folder)
        learner = ContinualClassifier.load(folder, make_model())

        test = ((graph.node_task <= task) & (graph.split == 2)).numpy()
        accuracy = (learner.predict(test) == labels[test]).mean()
        print(f"{len(learner.classes):2} classes: {accuracy:.0%} right on synthetic test nodes")

print(learner.predict([0, 150, 359]), learner.predict_proba([0, 150, 359]).amax(dim=1))
