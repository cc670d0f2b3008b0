"""One online update beside retraining on all history, and the update time of each strategy."""

import copy
from contextlib import suppress
from statistics import mean

from benchmarks.accuracy.ablation import ROWS
from benchmarks.accuracy.links import PYG_TGN_SETTINGS, events_of, untrained
from benchmarks.record import record
from benchmarks.timing import comparison, timed
from tgplug import OnlineMetaWrapper
from tgplug.evaluation.online import rank_period
from tgplug.graph import Events
from tgplug.graph.events import split_periods
from tgplug.online.settings import PRESETS

DATA, FIRST, PATIENCE, MOST_EPOCHS = "Wikipedia", 31, 2, 8
# The second is the best row with 6 steps in the `tuning` benchmark.
UPDATES = {"defaults": {}, "quick": {"steps": 6, "support": 1, "restart": "previous"}}
PERIODS = split_periods(events_of(DATA), 40)


def recall(online: OnlineMetaWrapper, index: int) -> float:
    past, pages = Events.cat(PERIODS[:index]), events_of(DATA).dst.unique()
    return rank_period(online, PERIODS[index], past, pages)["recall@20"]


def best_epoch(name: str, settings: dict) -> int:
    """By early stopping on the last validation period."""
    online, recalls = OnlineMetaWrapper(untrained(name, DATA, 0), **settings), []

    def after_each_epoch(stage: str, done: int, total: int) -> None:
        if done % FIRST == 0:
            recalls.append(recall(online, FIRST))
            if max(recalls) > max(recalls[-PATIENCE:]) or len(recalls) == MOST_EPOCHS:
                raise InterruptedError

    with suppress(InterruptedError):  # Twice the epochs, so that the rate has not begun to fall.
        history = Events.cat(PERIODS[:FIRST])
        online.fit(history, periods=FIRST, epochs=2 * MOST_EPOCHS, progress=after_each_epoch)
    return 1 + recalls.index(max(recalls))


def against_retraining(
    name: str, settings: dict, count: int
) -> tuple[list[dict], OnlineMetaWrapper]:
    epochs = best_epoch(name, settings)

    def retrained(periods: int) -> OnlineMetaWrapper:
        online = OnlineMetaWrapper(untrained(name, DATA, 0), **settings)
        return online.fit(Events.cat(PERIODS[:periods]), periods=periods, epochs=epochs)

    start, tests = retrained(FIRST), range(FIRST + 1, FIRST + 1 + count)
    fresh = [timed(lambda index=index: retrained(index)) for index in tests]
    theirs = mean(seconds for seconds, _ in fresh)
    their_recall = mean(recall(one, index) for (_, one), index in zip(fresh, tests, strict=True))
    rows = []
    for label, options in UPDATES.items():
        online = OnlineMetaWrapper(copy.deepcopy(start.model), **options, **settings)
        online.fit(Events.cat(PERIODS[:FIRST]), periods=FIRST, epochs=0)
        runs = [
            (online.update(PERIODS[index - 1]).seconds, recall(online, index)) for index in tests
        ]
        ours, our_recall = map(mean, zip(*runs, strict=True))
        beside = f"retraining, {epochs} epochs (one epoch: {theirs / epochs / ours:.1f}×)"
        accuracy = f"Recall@20 {our_recall:.3f} / {their_recall:.3f}, {count} periods"
        rows.append(comparison(f"Update of {name}, {label}", beside, ours, theirs, accuracy))
    return rows, start


def strategy_times(start: OnlineMetaWrapper) -> list[dict]:
    rows = []
    for name, options in ROWS.items():
        settings = {
            **PRESETS[options.get("strategy", "tgonline")].settings,
            **options,
            "meta_steps": 0,
        }
        settings.pop("strategy", None)
        history = Events.cat(PERIODS[:FIRST])
        if name == "retrain":
            online = OnlineMetaWrapper(untrained("attentive", DATA, 0), **settings)
            seconds, _ = timed(lambda online=online, past=history: online.fit(past, periods=FIRST))
        else:
            online = OnlineMetaWrapper(copy.deepcopy(start.model), **settings)
            online.fit(history, periods=FIRST, epochs=0)
            seconds = mean(online.update(period).seconds for period in PERIODS[FIRST : FIRST + 4])
        rows.append({"strategy": name, "seconds": round(seconds, 3)})
    return rows


def main() -> None:
    attentive, start = against_retraining("attentive", {}, 8)
    record("strategy_times", strategy_times(start), seeds=[0])
    tgn, _ = against_retraining("PyG TGN", PYG_TGN_SETTINGS, 2)
    record("update_cost", attentive + tgn, seeds=[0])


if __name__ == "__main__":
    main()
