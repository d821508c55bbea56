import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import Allocation, InputError, evaluate, load_scenario, numpy_policy

SCENARIO = load_scenario("paper-amarl", {"traffic.deadline_ms": 10, "traffic.payload_bytes": 300})


class Scripted:
    """One object for all tests, so that it is compiled once."""

    view = "local"

    def reset(self):
        self.slots = 0

    def __call__(self, view):
        self.slots += 1
        return self.rule(view)


SCRIPTED = Scripted()


def evaluate_rule(rule, *others, drops=100):
    SCRIPTED.rule = rule
    return evaluate([SCRIPTED, *others], SCENARIO, drops=drops, progress=False)


def select_best_sinr(view):
    assert type(view.own_gain_lin) is np.ndarray
    return np.argmax(view.own_gain_lin / (1 + view.uplink_lin), axis=0)


@pytest.mark.parametrize(
    "rule",
    [
        select_best_sinr,
        lambda view: select_best_sinr(view).astype(float).tolist(),
        lambda view: jnp.argmax(view.clear_se, axis=0),
        lambda view: Allocation(
            select_best_sinr(view), np.full(view.load.shape, view.levels_mw[0])
        ),
    ],
)
def test_a_numpy_policy_gets_the_same_drops_and_fading_as_the_compiled_one(rule):
    result = evaluate_rule(rule, "best-sinr")
    assert result.results[0].view == "local"
    for name, estimate in result["best-sinr"].items():
        assert result["Scripted"][name].mean == pytest.approx(estimate.mean, rel=1e-5)


def test_an_object_is_reset_for_each_episode_and_never_shared_between_batches():
    def check_slot_count(view):
        assert SCRIPTED.slots == round(11 - 10 * float(view.time_left))
        return select_best_sinr(view)

    evaluate_rule(check_slot_count, drops=3000)
    assert SCRIPTED.slots == 10


@pytest.mark.parametrize(
    ("rule", "pattern"),
    [
        (lambda x: select_best_sinr(x).T, r"shaped \[link, drop\] = \(4, 160\), not \(160, 4\)"),
        (lambda x: select_best_sinr(x)[:, :1], "shaped"),
        (lambda x: select_best_sinr(x) * np.nan, r"from 0 to 19, not nan \(link 0, drop 0\)"),
        (lambda x: select_best_sinr(x) * 0 + 20, "not 20"),
        (lambda x: select_best_sinr(x) * 0 - 1, "not -1"),
        (lambda x: select_best_sinr(x) * 0 + 2**32, "not 4294967296"),
        (lambda x: select_best_sinr(x) * 0 + 0.5, "not 0.5"),
        (lambda x: None, "array of numbers, not None"),
        (lambda x: Allocation(select_best_sinr(x) + 4, x.load), "bands .* from 0 to 3"),
        (lambda x: Allocation(select_best_sinr(x), x.load * np.nan), "a power that is NaN"),
        (lambda x: Allocation(select_best_sinr(x), x.load * 1e4), "above power.v2v_max_dbm"),
    ],
)
def test_an_invalid_output_is_named_and_never_clipped(rule, pattern):
    with pytest.raises(InputError, match=pattern) as caught:
        evaluate_rule(rule)
    assert "'Scripted'" in str(caught.value)


def test_an_exception_in_the_policy_propagates_unchanged():
    with pytest.raises(ZeroDivisionError) as caught:
        evaluate_rule(lambda view: 1 // 0)
    assert caught.traceback[-1].name == "<lambda>"
    assert evaluate_rule(select_best_sinr)["Scripted"]["delivery_probability"].mean > 0.5


def test_a_policy_receives_only_its_own_view():
    with pytest.raises(AttributeError, match="own_gain_lin"):
        evaluate(numpy_policy(select_best_sinr), SCENARIO, drops=2, progress=False)
