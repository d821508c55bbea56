"""Invariants that hold for any input. conftest.py seeds the examples."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from v2xlab import InputError, Scenario, budget, evaluate, load_scenario
from v2xlab.config.section import flatten_table, list_fields
from v2xlab.training.pretrained import open_pretrained_run

LINKS, BANDS = 5, 3
VEHICLES = 2 * LINKS + BANDS
seeds = st.integers(0, 2**32 - 1)


def sample_slot(seed):
    rng = np.random.default_rng(seed)
    return {
        "positions_m": rng.uniform(0, 500, (VEHICLES, 2)),
        "link_tx": np.arange(LINKS),
        # Some receivers also transmit, so that half-duplex blocking occurs.
        "link_rx": (np.arange(LINKS) + rng.integers(1, 2 * LINKS, LINKS)) % (2 * LINKS),
        "band": rng.integers(BANDS, size=LINKS),
        "power_dbm": rng.uniform(-10, 20, LINKS),
        "active": rng.random(LINKS) < 0.8,
        "uplink_tx": 2 * LINKS + np.arange(BANDS),
        "loss_v2v_db": rng.uniform(40, 160, (VEHICLES, VEHICLES, BANDS)),
        "loss_v2i_db": rng.uniform(60, 140, (VEHICLES, BANDS)),
    }


def compute_budget(slot):
    return budget({name: values.tolist() for name, values in slot.items()})


@given(seeds, st.permutations(range(LINKS)), st.permutations(range(BANDS)))
def test_relabelling_links_and_bands_relabels_the_results(seed, links, bands):
    slot = sample_slot(seed)
    moved = slot | {x: slot[x][links] for x in ("link_tx", "link_rx", "power_dbm", "active")}
    moved |= {x: slot[x][..., bands] for x in ("uplink_tx", "loss_v2v_db", "loss_v2i_db")}
    moved["band"] = np.argsort(bands)[slot["band"][links]]
    before, after = compute_budget(slot), compute_budget(moved)
    np.testing.assert_allclose(after.v2v_se, before.v2v_se[links], 1e-5, 1e-7)
    np.testing.assert_allclose(after.v2i_se, before.v2i_se[bands], 1e-5, 1e-7)
    sensed_dbm = before.sensed_interference_dbm[links][:, bands]
    np.testing.assert_allclose(after.sensed_interference_dbm, sensed_dbm, atol=1e-4)


@given(seeds, st.integers(0, LINKS - 1), st.floats(0, 3))
def test_a_higher_power_never_raises_another_links_rate(seed, link, gain_db):
    slot, is_target = sample_slot(seed), np.arange(LINKS) == link
    raised = {
        "power_dbm": slot["power_dbm"] + gain_db * is_target,
        "active": slot["active"] | is_target,
    }
    before, after = compute_budget(slot), compute_budget(slot | raised)
    assert (after.v2v_se <= before.v2v_se * (1 + 1e-6))[~is_target].all()
    assert (after.v2i_se <= before.v2i_se * (1 + 1e-6)).all()
    assert after.v2v_se[link] >= before.v2v_se[link] * (1 - 1e-6)


def find_setting_bounds(scenario):
    """Return the bounds of each float setting. Changing one does not recompile."""
    schema = Scenario.model_json_schema()["$defs"]
    values, found = flatten_table(scenario.model_dump()), {}
    for key in list_fields(Scenario):
        section, _, name = key.partition(".")
        if isinstance(values.get(key), float) and not key.startswith("trace."):
            field = schema[type(getattr(scenario, section)).__name__]["properties"][name]
            bounds = next(x for x in field.get("anyOf", [field]) if x.get("type") == "number")
            low = bounds.get("minimum", bounds.get("exclusiveMinimum", np.nan) + 1e-9)
            found[key] = (low, bounds.get("maximum", bounds.get("exclusiveMaximum", np.nan) - 1e-9))
    assert np.isfinite(list(found.values())).all(), f"A setting has no bound: {found}"
    return {k: v for k, v in found.items() if k not in ("traffic.deadline_ms", "traffic.slot_ms")}


SHORT = {"traffic.deadline_ms": 3, "mobility.vehicles": 12, "links.count": 3, "spectrum.bands": 2}
SHORT |= {"power.v2i_control": "open-loop"}


@pytest.mark.parametrize(
    ("preset", "policy"), [("urban-nr", "v2xnet"), ("paper-liang", "best-response")]
)
def test_nothing_is_non_finite_at_the_extremes_of_the_settings(preset, policy):
    base = load_scenario(preset, SHORT)
    source = open_pretrained_run(policy, base) if policy == "v2xnet" else policy
    ends, rng, evaluated_count = find_setting_bounds(base), np.random.default_rng(0), 0
    single = [{key: value} for key, pair in ends.items() for value in pair]
    combined = [{key: rng.choice(pair) for key, pair in ends.items()} for _ in range(30)]
    for changes in single + combined:
        scenario = base
        for key, value in changes.items():
            try:
                scenario = load_scenario(scenario, {key: value})
            except InputError:  # It conflicts with another setting.
                continue
        evaluated_count += scenario != base
        result = evaluate(source, scenario, drops=8, progress=False).results[0]
        assert np.isfinite([x.mean for x in result.metrics.values()]).all(), json.dumps(changes)
    assert evaluated_count > 80
