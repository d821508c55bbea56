import pytest


@pytest.fixture
def skip_figures(monkeypatch):
    """Rendering a study's figures takes longer than its small jobs."""
    monkeypatch.setattr("v2xlab.experiments.study_report.plot_results", lambda *_: [])


@pytest.fixture
def random_baseline_only(monkeypatch):
    """Limit `compare` to one baseline. Each further scheme costs seconds of compilation."""
    module = "v2xlab.experiments.compare"
    monkeypatch.setattr(f"{module}._list_baselines", lambda _: ({"random": ["random"]}, {}))
    monkeypatch.setattr(f"{module}._list_pretrained", lambda *_: {})
