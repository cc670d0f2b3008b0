"""A strategy of your own: name the class whose mean features are nearest."""

import tempfile

import torch

from tgplug import ContinualClassifier, continual, datasets, models


class NearestMean(continual.Strategy):
    def learn(self, model, state, task):
        x = model.layers(task.nodes)[0]
        means = [x[task.y == c].mean(dim=0) for c in range(task.num_old, task.num_classes)]
        return {"means": torch.cat([state.get("means", x[:0]), torch.stack(means)])}

    def logits(self, model, state, nodes, t=None):
        return -torch.cdist(model.layers(nodes, t)[0], state["means"])

    def forget(self, nodes, state):
        return state  # The means hold no row of any one node.


graph = datasets.synthetic_open_graph(num_tasks=2)
model = models.build_model("tgat", graph.events, x=graph.x)
learner = ContinualClassifier(model, strategy=NearestMean())
with tempfile.TemporaryDirectory() as folder:
    for task in range(graph.num_tasks):
        train = graph.mask(task, "train")
        print(learner.learn_task(train, graph.y[train], graph.task_events(task)))
        learner.save(folder)  # The state is stored, and the code is not, so pass it again.
        learner = ContinualClassifier.load(folder, model, strategy=NearestMean())
