import numpy as np
import pytest

from v2xlab import InputError, budget

SLOT = {
    "positions_m": [[0, 0], [100, 0], [0, 50]],
    "link_tx": [0],
    "link_rx": [1],
    "band": [0],
    "power_dbm": [23],
    "uplink_tx": [2],
}


def test_slots_match_the_public_simulator(reference):
    for case in reference("liang_slots.json"):
        actual = budget(case, "paper-liang").to_dict()
        for name in ("v2i_se", "v2v_se", "sensed_interference_dbm"):
            np.testing.assert_allclose(actual[name], case[name], rtol=0, atol=1e-3)
            # The reference takes log2(1 + x), which rounds x to 2e-16.
            np.testing.assert_allclose(actual[name], case[name], rtol=1e-3, atol=1e-15)
        assert actual["loss_v2v_db"] == case["loss_v2v_db"]


def test_a_budget_matches_a_manual_calculation():
    """The link is LOS(100) = 98.79 dB and the uplink reaches its receiver by NLOS(100, 50)."""
    result = budget(SLOT, "urban")
    noise_mw, uplink_mw = 10 ** (-17.4) * 2.5e6, 10 ** ((23 + 6 - 9 - 125.05) / 10)
    signal_dbm = 23 + 6 - 9 - 98.79
    assert result.loss_v2v_db.shape == (3, 3, 1)
    assert result.v2v_signal_dbm == pytest.approx([signal_dbm], abs=0.01)
    expected_mbps = 2.5 * np.log2(1 + 10 ** (signal_dbm / 10) / (noise_mw + uplink_mw))
    assert result.v2v_rate_mbps == pytest.approx([expected_mbps], abs=0.01)


def test_a_half_duplex_receiver_is_blocked_while_it_transmits_on_any_band():
    both_ways = {"link_tx": [0, 1], "link_rx": [1, 0], "band": [0, 1], "power_dbm": [23, 23]}
    slot = SLOT | both_ways | {"uplink_tx": [2, 2]}
    assert not budget(slot).v2v_se.any()
    full_duplex = budget(slot, overrides={"vehicle.duplex": "self-coupling"})
    assert full_duplex.v2v_se.all()
    one_way = budget(slot | {"active": [True, False]})
    assert one_way.v2v_se[0] == pytest.approx(full_duplex.v2v_se[0])
    assert one_way.to_dict()["v2v_signal_dbm"][1] is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"power_mw": [200]}, "Did you mean 'power_dbm'"),
        ({"power_dbm": [200]}, r"power_dbm\[0\] = 200.*dBm"),
        ({"power_dbm": [float("nan")]}, "finite"),
        ({"power_dbm": [23, 23]}, "power_dbm must have 1 entries"),
        ({"band": [1]}, "band must be from 0 to 0; got 1"),
        ({"link_rx": [3]}, "link_rx must be from 0 to 2; got 3"),
        ({"link_rx": [0]}, "to itself"),
        ({"n_vehicles": 4}, "3 positions"),
        ({"loss_v2i_db": [[-90], [-90], [-90]]}, "positive dB"),
        ({"loss_v2i_db": [[90], [90, 90], [90]]}, "3 x 1 entries"),
        ({"positions_m": [[0, 0]] * 3000}, "exceeds the limit"),
    ],
)
def test_an_invalid_slot_names_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        budget(SLOT | change)
