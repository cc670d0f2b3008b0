"""Each strategy's settings on validation data: fit on periods 1-24, then validate on 25-32."""

import torch

from benchmarks.links import DATA, first_periods, trained
from benchmarks.record import record
from tgplug.evaluation import evaluate_online

RATES = (3e-4, 1e-3, 3e-3)
GRID = [
    *(("finetune", {"lr": lr, "support": support}) for lr in RATES for support in (1, 2)),
    *(("roland", {"lr": lr, "support": support}) for lr in RATES for support in (1, 2)),
    *(("tgonline", {"lr": lr, "sigma": sigma}) for lr in RATES[1:] for sigma in (0.1, 0.3)),
    *(("tgonline", {"restart": restart}) for restart in ("global", "previous")),
    *(
        ("tgonline-paper", {"lr": lr, "sigma": sigma})
        for lr in (0.03, 0.1, 0.3)
        for sigma in (0.1, 1)
    ),
    *(("tgonline-paper", {"lr": lr, "sigma": 0.1}) for lr in (1, 3)),
]


def main() -> None:
    torch.set_num_threads(1)
    models = {data: trained(data, seed=0, offline=24) for data in DATA}
    split = {"periods": 32, "offline": 24, "validation": 8, "epochs": 0, "meta_steps": 0}
    rows = []
    for strategy, settings in GRID:
        row = {"strategy": strategy, "settings": ", ".join(f"{k}={v}" for k, v in settings.items())}
        for data, model in models.items():
            result = evaluate_online(
                model, first_periods(data, 32), strategy=strategy, **split, **settings
            )
            row[data] = (result.validation["recall@20"] + result.validation["ndcg@20"]) / 2
        rows.append(row | {"mean": sum(row[data] for data in DATA) / len(DATA)})
        print(rows[-1], flush=True)
    record("tuning", rows, seeds=[0])


if __name__ == "__main__":
    main()
