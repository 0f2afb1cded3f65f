import io
import math

import pytest
from matplotlib.figure import Figure

import passlab
from passlab.experiments.results import Bars
from passlab.planner.arena import lifetimes
from passlab.views.charts import intervals
from passlab.views.figures import INK
from tests.views.samples import cancel_negations, layers, merge_relus, texts


@pytest.fixture(scope="module")
def run():
    return passlab.Manager("mine", [merge_relus, cancel_negations]).run(layers(3))


@pytest.fixture(scope="module")
def program(encoder):
    return passlab.compile(encoder, dry_run=True)


def bars(figure):
    return [(bar.get_x(), bar.get_width()) for bar in figure.axes[0].patches]


def test_a_run_plots_the_nodes_that_each_pass_removed(run):
    assert isinstance(run.plot(), Figure) and bars(run.plot()) == [(0, 3), (0, 6)]
    assert {"6 → 3", "6 → 0", "Neg"} <= set(texts(run.plot("operators").svg()))


def test_the_flame_chart_keeps_each_pass_within_its_manager(run):
    (start, length), *passes = bars(run.plot("flame"))
    assert len(passes) == 2 and length == pytest.approx(run.spans[0].seconds * 1e3)
    assert all(start <= left and left + width <= start + length for left, width in passes)
    assert "<title>merge_relus: " in run.plot("flame").svg()


def test_intervals_start_from_the_reference_and_skip_what_is_unknown():
    values, low, high = [1.5, 0.5, math.nan], [1.4, 0.25, math.nan], [1.75, 0.6, math.nan]
    figure = intervals(Bars(["a", "b", "c"], values, low, high, ["", "", "wrong"], "speedup", 1.0))
    assert bars(figure) == [(1, 0.5), (1, -0.5), (1, 0)]
    assert [list(line.get_xdata()) for line in figure.axes[0].lines[:2]] == [
        [1.4, 1.75],
        [0.25, 0.6],
    ]
    assert "wrong" in texts(figure.svg())


def test_the_arena_has_a_rectangle_for_each_tensor(program):
    rectangles = program.plot("memory").axes[0].collections[0].get_paths()
    assert len(rectangles) == len(lifetimes(program.plans[0]))
    assert max(each.vertices[:, 1].max() for each in rectangles) == program.memory.arena_bytes


@pytest.mark.parametrize("kind", ["time", "roofline"])
def test_estimates_are_called_estimates(program, kind):
    assert any("estimated" in text for text in texts(program.plot(kind).svg()))


def test_a_chart_follows_the_theme_and_saves_like_any_figure(program):
    figure, file = program.plot("streams"), io.BytesIO()
    assert "currentColor" in figure.svg() and INK not in figure.svg()
    figure.savefig(file, format="pdf")
    assert file.getvalue().startswith(b"%PDF")


def test_an_unknown_chart_is_refused(run):
    with pytest.raises(passlab.PasslabError, match="Did you mean 'flame'"):
        run.plot("flames")
