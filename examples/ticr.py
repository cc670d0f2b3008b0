"""TICR in your own training loop. The lines marked `# +` are all that it adds."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tgplug import TICRRegularizer, datasets, models

torch.manual_seed(0)
graph = datasets.synthetic_open_graph(num_tasks=3)


def accuracy_on_first_task(alpha: float) -> float:
    model = models.build_model("tgat", graph.events, x=graph.x)  # or from_tgn, from_gnn
    head = nn.Linear(64, len(graph.class_names))
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=0.01)
    ticr = TICRRegularizer(model, head)  # +

    for task in range(graph.num_tasks):
        events = graph.task_events(task)
        model.observe(events)
        ticr.observe(events)  # +
        train = graph.mask(task, "train").nonzero().squeeze(1)
        for _ in range(5):
            for nodes in train[torch.randperm(len(train))].split(64):
                z, labels = model.embed(nodes), graph.y[nodes]
                logits = head(z)
                loss = cross_entropy(logits, labels)
                loss = loss + alpha * ticr(nodes, z, logits, labels)  # +
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        ticr.end_task(train, graph.y[train])  # +

    test = graph.mask(0, "test").nonzero().squeeze(1)
    logits = head(model.eval().embed(test))[:, :3]  # Task-aware: among the first task's classes.
    return 100 * (logits.argmax(dim=1) == graph.y[test]).float().mean().item()


print(f"First task, in the end, without TICR: {accuracy_on_first_task(alpha=0):.0f}%")
print(f"First task, in the end, with TICR:    {accuracy_on_first_task(alpha=1):.0f}%")
