import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, make_result
from matplotlib import pyplot

import jaxql

TABULAR_METRICS = "episode_length", "loss", "td_error", "q"
TABULAR_TITLES = ["greedy return", "Q", "episode length", "loss", "|TD error|"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def make_result_with_metrics(metric_names, value=1.0, **options):
    result = make_result([1, 2], **options)
    result.metrics.update({name: np.full((2, 4), value) for name in metric_names})
    return result


def test_plots_draw_result_values():
    results = [make_result([4 * rate, 12 * rate], learning_rate=rate) for rate in (10.0, 1.0)]
    steps, mean_returns = jaxql.plots.curves(results).lines[1].get_data()
    assert (steps.tolist(), mean_returns.tolist()) == ([100, 200, 300, 400], [2, 4, 6, 8])
    assert jaxql.plots.sensitivity(results).lines[0].get_xydata().tolist() == [[1, 8], [10, 80]]
    assert jaxql.plots.scores(results).collections[0].get_offsets()[:, 0].tolist() == [40, 120]


def test_pyplot_manages_figure_only_without_out():
    result = make_result([1, 2])
    interactive_ax, saved_ax = jaxql.plots.scores(result), jaxql.plots.scores(result, out="a.svg")
    assert pyplot.gcf() is interactive_ax.figure
    assert saved_ax.figure.canvas.manager is None


def test_curves_has_panel_per_env():
    results = [
        make_result([tau, 2 * tau], env=env, tau=tau)
        for env in ("CartPole-v1", "Acrobot-v1")
        for tau in range(1, 10)
    ]
    assert [len(ax.lines) for ax in jaxql.plots.curves(results, out="curves.png")] == [8, 8]


def test_curves_escapes_mathtext():
    results = [make_result([1, 2], label=text) for text in ("plain", "$x^$")]
    jaxql.plots.curves(results, out="curves.svg")  # "$x^$" is a syntax error in mathtext
    assert "x^" in Path("curves.svg").read_text()


def test_curves_accepts_extreme_returns_and_underscore_names():
    result = make_result(np.float32([3e38, -3e38, 3e38]))
    experiment = result.experiment.replace(named_variants={"_custom": {}})
    ax = jaxql.plots.curves(dataclasses.replace(result, experiment=experiment), out="curves.png")
    assert ax.get_legend().texts[0].get_text() == "_custom (n=3)"


def test_sensitivity_legend_and_error_bars_do_not_overlap():
    results = [
        make_result([1, 2, 4], learning_rate=learning_rate, gamma=index / 10)
        for learning_rate in (1e-3, 1e-2)
        for index in range(8)
    ]
    ax = jaxql.plots.sensitivity(results, out="sensitivity.png")
    (legend,) = ax.figure.legends
    assert not legend.get_window_extent().overlaps(ax.get_window_extent())
    assert len({line.get_xdata()[0] for line in ax.lines}) == 8


@pytest.mark.parametrize(
    ("metric_names", "titles"),
    [
        (TABULAR_METRICS, TABULAR_TITLES),
        (("bonus", "grad_norm", *TABULAR_METRICS), [*TABULAR_TITLES, "gradient norm", "bonus"]),
    ],
)
def test_diagnostics_has_panel_per_recorded_metric(metric_names, titles):
    axes = jaxql.plots.diagnostics(make_result_with_metrics(metric_names), out="diagnostics.png")
    assert [ax.get_title() for ax in axes] == titles


@pytest.mark.parametrize(
    ("options", "loss_medians"), [({"gamma": 0.5}, [1, 3]), ({"first_seed": 2}, [2])]
)
def test_diagnostics_mixes_results_with_and_without_grad_norm(options, loss_medians):
    without_grad_norm = make_result_with_metrics(["loss"], value=1.0)
    with_grad_norm = make_result_with_metrics(["loss", "grad_norm"], value=3.0, **options)
    _, loss_ax, grad_norm_ax = jaxql.plots.diagnostics(without_grad_norm, with_grad_norm)
    assert [line.get_ydata()[0] for line in loss_ax.lines] == loss_medians
    assert [line.get_ydata()[0] for line in grad_norm_ax.lines] == [3]


def test_report_command_writes_each_file_format(cli):
    flags = "--curves", "a.png", "--each-seed", "--scores", "b.pdf", "--sensitivity", "c.svg"
    output = cli("report", ROOT / "tests/fixtures/format-1/tabular", "--format", "markdown", *flags)
    assert "| gamma=0.9 | 2 |" in output
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert Path("b.pdf").read_bytes().startswith(b"%PDF")
    assert Path("c.svg").read_bytes().startswith(b"<?xml")
