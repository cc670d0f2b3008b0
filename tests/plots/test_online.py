import pytest

from tests.user_models import stream
from tgplug import plots
from tgplug.errors import SettingError
from tgplug.evaluation import evaluate_online
from tgplug.models import build_model


def test_each_figure_shows_the_results_figures():
    events = stream(400, items=60)
    result = evaluate_online(build_model("recency", events), events, periods=8, offline=4)

    def drawn(plot):
        (axes,) = plot([result]).axes
        assert axes.get_xlabel() and axes.get_ylabel() == "Recall@20"
        return list(axes.lines[0].get_ydata())

    assert drawn(plots.accuracy_per_period) == [p.metrics["recall@20"] for p in result.periods]
    assert drawn(plots.accuracy_against_time) == [result.test["recall@20"]]
    assert drawn(plots.degree_quartiles) == [result.test[f"q{q}/recall@20"] for q in (1, 2, 3, 4)]
    with pytest.raises(SettingError, match="nothing to draw"):
        plots.online_overview([])
