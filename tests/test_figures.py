import math
from itertools import combinations

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from cotlab import figures
from cotlab.study import Study

from experiments import plots, text_plots


def test_model_text_is_not_parsed_as_math(tmp_path):
    figures.apply_style()
    figure, ax = plt.subplots()
    text_plots.plot_text("$5 or $6", r"$\frac{1}{$ \x00" + "\nline" * 40, ax)
    figure.savefig(tmp_path / "panel.pdf")
    assert ax.texts[0].get_text().startswith(r"$\frac{1}{$")
    assert "27 lines left out" in ax.texts[0].get_text()


def test_footer_is_not_parsed_as_math():
    study, figure = Study.of("mine", preset="smoke"), plt.figure(figsize=(2, 2))
    study.save_figure("plot", figure, r"It costs $a_$ or $\frac$. " * 5)
    assert "$a_$" in figure.get_supxlabel() and (study.figure_directory / "plot.pdf").exists()


def test_underscore_label_stays_in_legend():
    table = pd.DataFrame({"condition": ["outcome", "_mine"], "metric": "cir", "seed": 0, "step": 0, "value": 1.0})
    table = table.assign(low=0.0, high=2.0)
    for draw in (
        lambda ax: figures.over_training(table, "cir", "condition", ax),
        lambda ax: figures.intervals(table, "metric", ax, "condition", x="value"),
        lambda ax: plots.plot_curves(table, "step", "condition", ax),
    ):
        figure, axes = plt.subplots(squeeze=False, layout="constrained")
        draw(axes[0, 0])
        figures.one_legend(axes)
        assert sum(text.get_text().endswith("_mine") for text in figure.legends[0].get_texts()) == 1


def test_point_labels_do_not_overlap():
    figure, ax = plt.subplots(figsize=(3, 3))
    positions = pd.Series([0, 0.5, 0.5, 0.51, 0.52, 1], index=[f"a_long_name_{i}" for i in range(6)])
    plots.plot_tasks(positions, positions, ax)
    plots.separate_labels(figure)
    boxes = [text.get_window_extent() for text in ax.texts if text.get_text()]
    assert len(boxes) == 6 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_footers_option_and_latex_escaping():
    study, figure = Study.of("mine", preset="smoke", footers=False), plt.figure(figsize=(2, 2))
    study.save_figure("plot", figure, "A note.")
    assert figure.get_supxlabel() == ""
    study.save_latex("table", pd.DataFrame({"a_b": ["5% & \\input{x}"], "cir": [math.nan]}, index=["$1"]))
    text = (study.figure_directory / "table.tex").read_text()
    assert r"a\_b" in text and r"\$1 & 5\% \& \textbackslash input\{x\} & --" in text


def test_first_conditions_keep_their_colours():
    few = figures.colours(["outcome", "sft_64"], "outcome", first=["sft_8", "sft_64"])
    many = figures.colours(["outcome", "sft_2", "sft_8", "sft_64"], "outcome", first=["sft_8", "sft_64"])
    assert few.items() <= many.items() and len(set(many.values())) == 4
    assert list(many) == ["outcome", "sft_2", "sft_8", "sft_64"]


@pytest.mark.parametrize("columns", [2, 3, 4])
def test_text_fits_panel(columns):
    figure = text_plots.plot_text_grid([[("A title", "8" * 300)] * columns])
    figure.draw_without_rendering()
    for ax in figure.axes:
        assert ax.texts[0].get_window_extent().x1 < ax.get_window_extent().x1


def test_format_condition():
    names = [figures.format_condition(name) for name in ("cir_1.0", "sft_64", "mine")]
    assert names == ["CIR reward, β = 1", "SFT on 64", "mine"]


def test_metric_labels():
    assert [figures.LABELS[name] for name in ("cir", "accuracy", "my_own")] == ["CIR (nats)", "Accuracy", "My own"]
