import itertools

import jax
import numpy as np
import pytest

from v2xlab import InputError, evaluate, train
from v2xlab.algorithms.joint_score import INTERACTION_TERM_COUNT, JointScore


def test_the_score_follows_its_formula_and_the_search_mostly_finds_its_maximum():
    levels, bands, links, batch = 2, 3, 3, 200
    rng = np.random.default_rng(0)
    unary = rng.normal(size=(levels, bands, links, batch))
    interaction = 0.5 * rng.normal(size=(INTERACTION_TERM_COUNT, *unary.shape))
    joint_actions = np.array(list(itertools.product(range(levels * bands), repeat=links)))
    scores, chosen = jax.jit(lambda x: (x(joint_actions[..., None]), x.search()))(
        JointScore(unary, interaction)
    )

    level, band = divmod(joint_actions[77], bands)
    sums = np.zeros((INTERACTION_TERM_COUNT, bands, batch))
    for link in range(links):
        sums[:, band[link]] += interaction[:, level[link], band[link], link]
    expected = unary[level, band, range(links)].sum(0) + (
        sums[0] ** 2 - (sums[1:] ** 2).sum(0)
    ).sum(0)
    np.testing.assert_allclose(scores[77], expected, atol=1e-4)
    assert (np.asarray(chosen) == joint_actions[np.argmax(scores, axis=0)].T).all(
        axis=0
    ).mean() > 0.85


def test_the_pretrained_weights_come_close_to_the_optimum(short_priority_overrides):
    result = evaluate(
        ["v2xnet-bs", "optimum"], "paper-priority", overrides=short_priority_overrides, drops=320
    )
    learned, best = result["v2xnet-bs"], result["optimum"]
    assert 0.98 < learned["objective"].mean / best["objective"].mean <= 1
    assert learned["signalling_bits_per_slot"].mean == 4 * (3 * 32 + 2)


def test_it_learns_without_enumerating_joint_actions_and_runs_at_32_links(
    short_priority_overrides, tmp_path
):
    overrides = short_priority_overrides | {
        "links.count": 5,
        "spectrum.bands": 2,
        "priority.emergency.links": [],
        "train.episodes": 32_000,
        "train.parallel_episodes": 640,
        "train.batch_size": 64,
        "train.candidates": 8,
        "train.width": 16,
    }
    run = train("v2xnet-bs", "paper-priority", out=tmp_path, overrides=overrides, progress=False)
    objective = run.metrics()["objective"]
    assert objective[-20:].mean() > 1.15 * objective[:2].mean()

    (result,) = evaluate(run, overrides={"links.count": 32}, drops=2).results
    assert result.metrics["signalling_bits_per_slot"].mean == 32 * (3 * 32 + 1)
    assert "links.count is 32, not 5" in result.notes[0]
    with pytest.raises(InputError, match="trained for 2 bands"):
        evaluate(run, overrides={"spectrum.bands": 3})
