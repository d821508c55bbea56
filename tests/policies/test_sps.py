import math

import equinox as eqx
import jax
import numpy as np
import pytest

from v2xlab import InputError, evaluate, load_scenario
from v2xlab.envs.factory import make_environment
from v2xlab.policies.rollout import rollout_episode
from v2xlab.policies.sps import Sps

BROADCAST = {"traffic.mode": "broadcast"}


def measure_selection_frequencies(mode, reserved_db, power_lin, keys):
    """Return the frequency of each of ten resources. `reserved_db` is above the threshold."""
    settings = {"spectrum.bands": 10, "sps.candidate_share": 0.3}
    sps, drops = Sps.from_scenario(load_scenario("urban", settings), mode), np.ones(6000)
    reserved_lin = sps.threshold_lin * 10 ** (np.array(reserved_db)[:, None] / 10) * drops
    power_lin = np.array(power_lin)[None, :, None] * drops
    selected = eqx.filter_jit(sps.select_resource)(reserved_lin, power_lin, keys(len(drops)))
    return np.bincount(selected, minlength=10) / len(drops)


@pytest.mark.parametrize(
    ("mode", "reserved_db", "expected"),
    [
        ("nr", [-9, -1, 1, 9, -9, -9, -9, 9, 9, 9], [0, 1, 4, 5, 6]),
        ("nr", [-1, 2, 4, 5.5, 6.5, 20, 20, 20, 20, np.inf], [0, 1, 2, 3]),  # Two 3 dB steps.
        ("lte", [-9, -1, 1, 9, -9, -9, -9, 9, 9, 9], [4, 5, 6]),
    ],
)
def test_selection_follows_the_standards_steps(mode, reserved_db, expected, keys):
    fractions = measure_selection_frequencies(mode, reserved_db, np.arange(10.0, 0, -1), keys)
    np.testing.assert_allclose(fractions, np.isin(range(10), expected) / len(expected), atol=0.025)


def test_the_reselection_counter_is_uniform_from_5_to_15(keys):
    settings = {
        "sps": {"mode": "nr", "interval_slots": 2, "first_uses": 1},
        "traffic": {"slot_ms": 50, "deadline_ms": 2000, "payload_bytes": "unlimited"},
        "links.count": 1,
        "spectrum.bands": 64,
        "fading.model": "none",
    }
    scenario = load_scenario("paper-liang", settings | {"mobility.vehicles": "auto"})

    @eqx.filter_jit
    def record_allocations(env, policy, rng):
        return rollout_episode(env, policy, env.create_drops(rng), lambda x: x.record.sent)[1]

    allocations = jax.device_get(
        record_allocations(make_environment(scenario), Sps.from_scenario(scenario), keys(1100))
    )
    counts = []
    for band, power_mw, reserves in zip(
        *(x[:, 0].T for x in jax.tree.leaves(allocations)), strict=True
    ):
        first, *slots = np.flatnonzero(power_mw)
        assert not reserves[first]
        slots = slots[: 1 + reserves[slots].argmin()]
        assert len(set(band[slots])) == 1
        assert (np.diff(slots) == 2).all()
        counts.append(len(slots))
    np.testing.assert_allclose(np.bincount(counts), [0] * 5 + [100] * 11, rtol=0.35)


def test_random_selection_matches_the_closed_form_reception_ratio(write_file):
    """Two vehicles, 230 m apart, with Rayleigh fading: each factor has a closed form."""
    rows = [(t, name, 10 * t + x, 0) for t in range(60) for name, x in (("a", 0), ("b", 230))]
    settings = {
        "mobility.trace": write_file(rows),
        "traffic.deadline_ms": 5,
        "broadcast": {"packet_bytes": [300], "range_m": 300, "periods": 1500},
        "v2v_channel.shadowing_los_db": 0,
        "power.v2v_max_dbm": 10,
    }
    result = evaluate("random", overrides=BROADCAST | settings, drops=8, progress=False)
    loss_db = 98.79 + 40 * math.log10(2.3)
    snr_db = 10 + 3 + 3 - 9 - loss_db + 174 - 10 * math.log10(2.5e6)
    needed_lin = 10**0.5 * (2 ** (2400 / 2500) - 1)
    expected = (1 - 1 / 5) * math.exp(-needed_lin / 10 ** (snr_db / 10))
    ratio, gap = result.results[0].by_distance
    assert (ratio["from_m"], ratio["mean"]) == (220, pytest.approx(expected, abs=0.012))
    assert gap["mean"] == pytest.approx(5 / expected, rel=0.03)


@pytest.mark.parametrize("policy", ["v2xnet", "best-sinr"])
def test_broadcast_rejects_a_policy_that_requires_links(policy):
    with pytest.raises(InputError, match=r"requires traffic\.mode = 'unicast'"):
        evaluate(policy, "freeway", overrides=BROADCAST)
