import pytest

from tests.user_models import stream
from tgplug import plots
from tgplug.errors import SettingError
from tgplug.evaluation import OnlineResult, evaluate_online
from tgplug.evaluation.online import PeriodResult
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


def rising_from(*levels):
    def period(number, level):
        metrics = {"recall@20": level + number / 100}
        return PeriodResult(period=number, is_test=True, metrics=metrics, update_seconds=1.0)

    return [OnlineResult(name=str(v), periods=[period(0, v), period(1, v)]) for v in levels]


def test_the_axis_breaks_only_across_a_wide_gap():
    figure = plots.accuracy_per_period(rising_from(0.7, 0.1, 0.66))
    (axes,) = figure.axes
    heights = (axes.transScale + axes.transLimits).transform([(1, y) for y in (0.11, 0.66, 0.71)])
    assert heights[0, 1] < 0.2 and heights[1, 1] < 0.35 and 0.9 < heights[2, 1] < 1
    assert all(0.085 < tick < 0.125 or 0.65 < tick < 0.718 for tick in axes.get_yticks())
    assert [text.get_text() for text in figure.legends[0].texts] == ["0.7", "0.1", "0.66"]
    for levels in ((0.7, 0.1), (0.7, 0.69, 0.62), (0.7, 0.4, 0.1)):
        assert plots.accuracy_per_period(rising_from(*levels)).axes[0].get_yscale() == "linear"
