import numpy as np
import pytest

from tgplug.errors import SettingError
from tgplug.evaluation import ContinualResult
from tgplug.plots import forgetting_matrix


def test_each_panel_shows_its_matrix_with_numbers_and_labels():
    matrix = np.array([[90, np.nan], [20, 80.0]])
    results = [
        ContinualResult(name, matrix, matrix, np.zeros(1), 0, 0, matrix[-1]) for name in "abcde"
    ]
    *panels, scale = forgetting_matrix(results).axes
    assert [panel.get_title() for panel in panels] == [f"{name}: AP 50.0" for name in "abcde"]
    cells = {text.get_position(): text.get_text() for text in panels[0].texts}
    assert cells == {(1, 1): "90", (1, 2): "20", (2, 2): "80"}
    assert panels[0].get_xlabel() and panels[0].get_ylabel() and "%" in scale.get_ylabel()
    with pytest.raises(SettingError, match="nothing to draw"):
        forgetting_matrix([])
