"""Synthetic results, so that these tests compile nothing."""

import itertools
from types import SimpleNamespace

import matplotlib.text
import numpy as np
import pytest
from matplotlib.transforms import Bbox

import v2xlab
from v2xlab.evaluation.jackknife import compute_mean, estimate_metrics
from v2xlab.evaluation.results import Evaluation
from v2xlab.evaluation.summary import PolicyResult, list_result_specs
from v2xlab.reporting.rendering import render_figure

DROP_COUNT = 200


@pytest.fixture(scope="session")
def user_metric():
    """The name of a registered metric, whose title is `Fairness (%)`."""

    @v2xlab.plugin("metric", "report_fairness")
    class Fairness(v2xlab.Metric):
        spec = v2xlab.MetricSpec("Fairness", "%", digits=1, higher_is_better=True)
        init = update = compute = None

    return "report_fairness"


@pytest.fixture(scope="session")
def make_evaluation():
    """Return a function from each scheme's view and means to an `Evaluation`.

    Each scheme's mean is exact. Its standard error is about 0.001, and independent of the others'.
    """

    def make(scenario, schemes):
        rng, specs = np.random.default_rng(0), list_result_specs(scenario)
        quantities, results = {}, []
        for name, (view, means) in schemes.items():
            noise = rng.normal(scale=0.014, size=DROP_COUNT)
            noise -= noise.mean()
            quantities[name] = {x: compute_mean(means.get(x, 0.5) + noise) for x in specs}
            results.append(PolicyResult(name, view, estimate_metrics(quantities[name])))
        measurements = {name: [SimpleNamespace(policy=None)] for name in schemes}
        reference = next(iter(schemes))
        return Evaluation(
            scenario, DROP_COUNT, 0, results, reference, specs, measurements, quantities
        )

    return make


@pytest.fixture
def assert_legible(monkeypatch):
    """Return a check that the texts that a figure draws are inside it and do not overlap."""

    def check(figure):
        render_figure(figure, "svg")
        boxes, draw = {}, matplotlib.text.Text.draw

        def record_box(text, renderer):
            draw(text, renderer)
            if text.get_visible() and text.get_text().strip():
                box = matplotlib.text.Text.get_window_extent(text, renderer)
                boxes[text] = Bbox(box.get_points())

        with monkeypatch.context() as patch:
            patch.setattr(matplotlib.text.Text, "draw", record_box)
            figure.canvas.draw()
        for text, box in boxes.items():
            assert figure.bbox.padded(1).count_contains(box.corners()) == 4, text
        for first, second in itertools.combinations(boxes, 2):
            assert not boxes[first].overlaps(boxes[second]), (first, second)
        return [text.get_text() for text in boxes]

    return check
