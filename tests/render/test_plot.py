import io
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from cases import FIELD, LANGUAGE, QUANTIZED, load
from matplotlib import pyplot
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text

import inspector


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png")
    return figure.axes[0]


def test_bars_of_groups_go_by_the_groups_names():
    by_module = load("fault_channel").errors().groupby("module").max(numeric_only=True)
    labels = [label.get_text() for label in drawn(inspector.plot.bars(by_module, "rel_l2")).get_yticklabels()]
    assert labels == [name or "(model)" for name in by_module.index]


@pytest.mark.parametrize("total", ["sum", "any", "mean"])
def test_groups_are_marked_only_if_a_member_is(total):
    errors = load("fault_masked").errors().assign(finding=lambda table: table["finding"].notna())
    groups = errors.groupby("op").agg({"rel_l2": "max", "faulty": total, "finding": total})
    names = inspector.plot.bars(groups, "rel_l2").axes[0].get_yticklabels()
    marked = [name.get_text().split()[-1] for name in names if name.get_fontweight() == "bold"]
    assert marked == ["addmm", "permute_copy"]


def test_a_marked_row_with_no_bar_is_in_the_legend():
    ax = inspector.plot.bars(inspector.load(FIELD / "token_out_of_range"), "rel_l2").axes[0]
    assert "has a finding; no value" in ax.get_legend_handles_labels()[1]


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


def words(ax):
    return [line for text in ax.texts for line in text.get_text().splitlines()]


def test_a_thousand_rows_fit_a_screen_and_name_the_worst():
    frame = pd.DataFrame({"module": [f"$layer^{n}^$" for n in range(1000)], "snr_db": np.linspace(10, 120, 1000)})
    figure = inspector.plot.bars(frame, "snr_db")
    assert figure.get_figheight() < 8
    assert words(drawn(figure))[:3] == ["1-6", "The worst", r"1. \$layer^0^\$: 10"]


def test_a_long_table_names_its_faults_at_their_bars_and_no_rounding():
    errors = load("fault_masked").errors()
    ax = drawn(inspector.plot.bars(errors, "introduced"))
    assert [text.xy[0] for text in ax.texts[:2]] == errors.index[errors["faulty"]].tolist()
    assert words(ax)[2:] == ["Faulty", "1. blocks.0.qkv  permute_copy  #2: 0.2", "2. blocks.1.down  addmm  #97: 0.0101"]
    for metric in ("introduced", "rel_l2", "cosine"):
        assert words(drawn(inspector.plot.bars(load("gpt"), metric))) == ["No row is faulty"]


@pytest.mark.parametrize("metric", ["cosine", "pcc"])
def test_a_likeness_is_drawn_as_its_distance_from_one(metric):
    errors = inspector.demo().errors()
    ax = drawn(inspector.plot.bars(errors, metric))
    (faulty,) = ax.collections[-1].get_paths()
    assert faulty.vertices[:, 0].max() == pytest.approx(1 - errors[metric][errors["faulty"]].item())
    assert ax.get_xlabel() == f"1 - {metric}; 8 empty tensors left out"


def test_a_figure_is_pyplots_and_follows_its_style():
    with pyplot.style.context("dark_background"):
        figure = inspector.plot.bars(load("fault_masked"), "introduced")
        drawn(figure)
    assert figure is pyplot.gcf()
    assert all(max(to_rgb(text.get_color())) > 0.8 for text in figure.findobj(Text) if text.get_text())


@pytest.mark.parametrize(
    ("plot", "needed"),
    [("timeline", "the Dump"), ("memory", "the Dump"), ("diff", "what diff"), ("error_map", "what compare")],
)
def test_a_plot_says_what_it_needs(plot, needed):
    with pytest.raises(inspector.InspectorError, match=f"needs {needed}.*was given a DataFrame"):
        getattr(inspector.plot, plot)(load("cnn").profile())


def test_bars_draw_into_given_axes():
    figure = Figure()
    ax = figure.add_subplot()
    assert inspector.plot.bars(load("cnn").profile(by="module"), "self_time", ax=ax) is figure
    assert ax.get_xlabel() == "self_time (ms)"


@pytest.mark.parametrize(("grid", "size"), [((1, 2), None), ((2, 1), (8, 5))])
def test_bars_in_neighbouring_axes_stay_apart(grid, size):
    figure, axes = pyplot.subplots(*grid, figsize=size)
    for ax, metric in zip(axes, ("cosine", "introduced"), strict=True):
        inspector.plot.bars(inspector.demo(), metric, ax=ax)
    figure.draw_without_rendering()
    first, second = (ax.get_tightbbox() for ax in axes)
    assert not first.overlaps(second)
    assert all(figure.bbox.contains(*corner) for box in (first, second) for corner in box.corners())
    names = [label.get_window_extent() for label in axes[0].get_yticklabels()]
    assert not any(upper.overlaps(lower) for upper, lower in pairwise(names))
    assert size is None or tuple(figure.get_size_inches()) == size


def test_bars_refuse_axes_that_they_cannot_have_to_themselves():
    times, axes = load("cnn").profile(by="op_type"), Figure().subplots(2)
    with pytest.raises(inspector.InspectorError, match=r"give axes\[0\]"):
        inspector.plot.bars(times, "p50", ax=axes)
    inspector.plot.bars(times, "p50", ax=axes[0])
    with pytest.raises(inspector.InspectorError, match="have bars already"):
        inspector.plot.bars(times, "p90", ax=axes[0])
    axes[0].clear()
    inspector.plot.bars(times, "p90", ax=axes[0])
    assert axes[0].get_xlabel() == "p90 (ms)"


def test_a_loop_of_plots_closes_its_oldest_and_none_of_the_users():
    own = pyplot.figure()
    with pyplot.rc_context({"figure.max_open_warning": 3}):
        figures = [inspector.plot.bars(pd.DataFrame({"mse": [1.0]}), "mse") for _ in range(4)]
    assert list(map(pyplot.figure, pyplot.get_fignums())) == [own, *figures[2:]]


def test_an_unknown_column_lists_the_choices():
    with pytest.raises(inspector.InspectorError, match=r"no numeric column 'snr'.*snr_db"):
        inspector.plot.bars(load("nan").errors(), "snr")
    with pytest.raises(inspector.InspectorError, match=r"did you mean snr_db.*errors have .*cosine.*times .*self_time"):
        inspector.plot.bars(load("nan"), "snr")
    with pytest.raises(inspector.InspectorError, match=r"plot the table from errors\(\)"):
        inspector.plot.bars(load("nan").profile(), "mse")


def test_every_view_of_tokens_memory_and_advice_draws(command, tmp_path):
    for metric in ("tokens", "memory", "suggestions", "headroom"):
        assert command("plot", LANGUAGE / "one_method", "--metric", metric, "-o", tmp_path / "plot.svg")[0] == 0
        assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_a_diff_is_drawn_with_both_builds():
    figure = inspector.plot.diff(inspector.diff(QUANTIZED / "troubled", QUANTIZED / "troubled_kept"))
    assert [text.get_text() for text in drawn(figure).get_legend().get_texts()] == ["baseline", "candidate"]
