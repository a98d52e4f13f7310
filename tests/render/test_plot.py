import io

import numpy as np
import pandas as pd
import pytest
from cases import LANGUAGE, QUANTIZED, load
from matplotlib.figure import Figure

import inspector


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png")
    return figure.axes[0]


def test_bars_name_operators_and_reach_their_values():
    errors = load("fault_channel").errors()
    ax = drawn(inspector.plot.bars(errors, "rel_l2"))
    assert "blocks.0.conv2  convolution  #5" in [label.get_text() for label in ax.get_yticklabels()]
    assert ax.get_xscale() == "log"
    ends = [path.vertices[:, 0].max() for bars in ax.collections for path in bars.get_paths()]
    assert sorted(ends) == sorted(errors["rel_l2"][errors["rel_l2"] > 0])
    assert "faulty" in [text.get_text() for text in ax.get_legend().get_texts()]


def test_infinite_and_missing_values_are_marked_not_dropped():
    ax = drawn(inspector.plot.bars(load("nan").errors(), "snr_db"))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["infinite", "no value"]
    assert np.isfinite(ax.get_xlim()).all()
    assert len(ax.get_yticklabels()) == 5


def test_a_thousand_rows_fit_a_screen_and_name_the_worst_without_overlap():
    frame = pd.DataFrame({"module": [f"$layer^{n}^$" for n in range(1000)], "snr_db": np.linspace(10, 120, 1000)})
    figure = inspector.plot.bars(frame, "snr_db")
    notes = drawn(figure).texts
    assert figure.get_figheight() < 8
    assert "layer^0^" in notes[0].get_text()
    assert np.diff([note.get_position()[1] for note in notes]).max() < -0.05


def test_bars_draw_into_given_axes():
    figure = Figure()
    ax = figure.add_subplot()
    assert inspector.plot.bars(load("cnn").profile(by="module"), "self_time", ax=ax) is figure
    assert ax.get_xlabel() == "self_time (ms)"


def test_an_unknown_column_lists_the_choices():
    with pytest.raises(inspector.InspectorError, match=r"no numeric column 'snr'.*snr_db"):
        inspector.plot.bars(load("nan").errors(), "snr")


def test_every_view_of_tokens_memory_and_advice_draws(command, tmp_path):
    for metric in ("tokens", "memory", "suggestions", "headroom"):
        assert command("plot", LANGUAGE / "one_method", "--metric", metric, "-o", tmp_path / "plot.svg")[0] == 0
        assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_a_diff_is_drawn_with_both_builds():
    figure = inspector.plot.diff(inspector.diff(QUANTIZED / "troubled", QUANTIZED / "troubled_kept"))
    assert [text.get_text() for text in drawn(figure).get_legend().get_texts()] == ["baseline", "candidate"]
