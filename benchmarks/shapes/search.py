"""Chooses a rival's settings on validation data, and then tests it."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import pandas as pd

Choices = Mapping[str, Sequence]
Evaluate = Callable[..., list[dict[str, float]]]
"""Takes a split, a seed and the settings by name, and gives the metrics of each of its periods."""


def best_settings(merit: Callable[..., float], choices: Choices) -> dict:
    """From the first value of each setting, changes one at a time until no change gains."""
    merit = cache(merit)
    best = {name: values[0] for name, values in choices.items()}
    while True:
        before = best
        for name, values in choices.items():
            tried = [best] + [best | {name: value} for value in values]
            best = max(tried, key=lambda settings: merit(**settings))
        if best == before:
            return best


def tuned_row(
    evaluate: Evaluate,
    choices: Choices,
    *,
    validation: object,
    test: object,
    seeds: Sequence[int] = (0,),
    by: Sequence[str] = ("recall@20", "ndcg@20"),
) -> dict:
    """The settings that validate best `by` these metrics, and their test figures over the seeds."""

    @cache
    def means(split: object, seed: int, **settings: object) -> pd.Series:
        return pd.DataFrame(evaluate(split, seed, **settings)).mean()

    def merit(**settings: object) -> float:
        return means(validation, seeds[0], **settings)[list(by)].sum()

    settings = best_settings(merit, choices)
    validated = means(validation, seeds[0], **settings)
    tested = pd.DataFrame([means(test, seed, **settings) for seed in seeds])
    summaries = [statistics.mean, statistics.stdev] if len(seeds) > 1 else [statistics.mean]
    return {
        "settings": ", ".join(f"{name}={value}" for name, value in settings.items()),
        "validation": " / ".join(f"{validated[name]:.3f}" for name in by),
        **{name: [summary(tested[name]) for summary in summaries] for name in tested},
    }
