"""Updates of one event each on CollegeMsg, against `observe`."""

import copy

import tgplug
from benchmarks.record import record
from tgplug.evaluation.online import rank_period
from tgplug.graph import as_events

FITTED, ARRIVALS, EVERY, TESTED = 30_000, 2_000, 250, 1_000


def tiny_rows(seed):
    events = as_events(tgplug.datasets.load("collegemsg").events)
    for prior in (True, False):
        model = tgplug.models.build_model(
            "attentive", events[:FITTED], num_nodes=events.num_nodes, seed=seed
        )
        fitted = tgplug.OnlineMetaWrapper(tgplug.RecencyPrior(model) if prior else model, seed=seed)
        fitted.fit(events[:FITTED], periods=20)
        for call in ("observe", "update"):
            online, recalls = copy.deepcopy(fitted), []
            for end in range(FITTED + 1, FITTED + ARRIVALS + 1):
                getattr(online, call)(events[end - 1 : end])
                if end % EVERY == 0:
                    coming = events[end : end + TESTED]
                    metrics = rank_period(online, coming, events[:end], events.dst.unique())
                    recalls.append(metrics["recall@20"])
            yield {
                "model": "attentive" + " with the prior" * prior,
                "each event goes to": f"`{call}`",
                "mean Recall@20": round(sum(recalls) / len(recalls), 3),
                "lowest": round(min(recalls), 3),
            }


if __name__ == "__main__":
    record("tiny_updates", list(tiny_rows(0)), seeds=[0])
