import json
import math

import numpy as np
import pytest

from v2xlab import evaluate, load_scenario
from v2xlab.cli.tables import print_evaluation
from v2xlab.core.random import CounterRng, Split
from v2xlab.evaluation import close_passes

SHORT = {"traffic.deadline_ms": 20}
METRIC = "common_interference_dbm"


def evaluate_rule(**options):
    return evaluate("random", "paper-priority", overrides=SHORT, progress=False, **options)


@pytest.mark.usefixtures("xla_optimisations")
def test_mean_interference_is_covered_and_agrees_with_plain_sampling(monkeypatch):
    estimates = [evaluate_rule(drops=500, seed=seed)["random"][METRIC] for seed in range(20)]
    pooled_dbm = 10 * np.log10(np.mean([10 ** (x.mean / 10) for x in estimates]))
    assert sum(x.low <= pooled_dbm <= x.high for x in estimates) >= 17
    assert np.median([x.high - x.low for x in estimates]) < 3.5

    monkeypatch.setattr(
        "v2xlab.experiments.evaluate.sample_close_passes", lambda *_: close_passes.UNWEIGHTED
    )
    plain = evaluate_rule(drops=500_000, seed=99)["random"][METRIC]
    assert plain.mean == pytest.approx(pooled_dbm, abs=1)


@pytest.mark.usefixtures("xla_optimisations")
def test_the_weights_sum_to_the_number_of_test_drops():
    scenario = load_scenario("paper-priority", SHORT)
    sample = close_passes.sample_close_passes(scenario, CounterRng.from_seed(0, Split.TEST), 500)
    assert len(sample.added_index) == pytest.approx(500, abs=80)
    drop_index = np.append(np.arange(500), sample.added_index)
    assert sample.get_weights(drop_index).sum() == pytest.approx(500, rel=0.05)
    samples = [
        close_passes.sample_close_passes(scenario, CounterRng.from_seed(seed, Split.TEST), 500)
        for seed in (0, 1)
    ]
    assert samples[0] is sample is not samples[1]


@pytest.mark.usefixtures("xla_optimisations")
def test_too_few_drops_give_no_upper_bound_and_no_verdict(capsys):
    result = evaluate_rule(drops=10)
    metrics = result["random"]
    assert metrics[METRIC].low < metrics[METRIC].mean < metrics[METRIC].high == math.inf
    assert metrics["objective"].low == -math.inf
    assert not metrics["priority_interference_gap_db"].is_bounded
    assert metrics["v2i_sum_rate_mbps"].is_bounded
    assert result.results[0].constraints[0].verdict == "no verdict"
    document = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert document["results"][0]["metrics"][METRIC]["high"] is None
    print_evaluation(result)
    assert "cannot bound" in capsys.readouterr().out
