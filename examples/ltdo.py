"""LTDO in your own training loop. The lines marked `# +` are all that it adds."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tgplug import LTDOLoss, datasets, models

torch.manual_seed(0)
graph = datasets.synthetic_open_graph(num_tasks=3)


def shift_at_last_task(beta: float) -> float:
    model = models.build_model("tgat", graph.events, x=graph.x)  # or from_tgn, from_gnn
    head = nn.Linear(64, len(graph.class_names))
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=0.01)
    ltdo = LTDOLoss(model)  # +

    for task in range(graph.num_tasks):
        model.observe(graph.task_events(task))
        train = graph.mask(task, "train").nonzero().squeeze(1)
        train = train[torch.randperm(len(train))]
        for _ in range(5):
            for nodes in train.split(64):
                layers = model.layers(nodes)  # One pass gives every depth; the last is `embed`.
                loss = cross_entropy(head(layers[-1]), graph.y[nodes])
                loss = loss + beta * ltdo(nodes, layers)  # +
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        shift = ltdo(train, model.layers(train)).item()
        ltdo.end_task(train)  # +
    return shift


print(f"MMD between the last two tasks, without LTDO: {shift_at_last_task(beta=0):.3f}")
print(f"MMD between the last two tasks, with LTDO:    {shift_at_last_task(beta=1):.3f}")
