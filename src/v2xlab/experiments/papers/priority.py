"""The claims in the abstract and in Sections 4 and 5 of the priority paper."""

import functools
from collections.abc import Iterator

import numpy as np

from v2xlab.evaluation.jackknife import Quantity
from v2xlab.experiments.papers.claims import NEGATIVE, POSITIVE, Claim, Range, compute_gain_pct
from v2xlab.experiments.papers.units import get_paper_units
from v2xlab.experiments.results import MetricReader, Results, compute_window_rewards

TABLE_2 = "table2"

_DQN = "priority-dqn"
_V2V, _V2I = "v2v_sum_rate_mbps", "v2i_sum_rate_mbps"
_PRIORITY, _COMMON = "priority_interference_dbm", "common_interference_dbm"
_GAP = "priority_interference_gap_db"
_RATES = {_V2V: "V2V rate", _V2I: "V2I rate"}
# The paper gives no tolerances. These define "the same", and how much of a gain is required.
_RATE_PCT, _LEVEL_DB, _GAIN_FRACTION = 5.0, 3.0, 0.9
_SAME_RATE, _SAME_LEVEL = Range.from_centre(0, _RATE_PCT), Range.from_centre(0, _LEVEL_DB)
_WEIGHT, _FEEDBACK_VALUES = 8e5, 3
# Table 2: the V2V rate, the V2I rate, and the interference at a common link.
_STATED = {
    _DQN: (2023, 7205, -24.4),
    "c-decision": (1981, 6702, -23.5),
    "solen": (2012, 7108, -24.2),
    "gnn-rl": (1726, 6577, -24.3),
    "random": (794, 6348, -20.3),
}
_STATED_PRIORITY_DB = -38.6
_STATED_GAINS_PCT = ((_V2I, "random", 13.5), (_V2V, "c-decision", 2.12), (_V2I, "c-decision", 7.51))
_STATED_ORDERS = ((_DQN, "solen"), (_DQN, "gnn-rl"), ("c-decision", "random"), ("solen", "random"))


def list_claims(results: Results) -> Iterator[Claim]:
    """Yield the claims on Fig. 3 to 9 and Table 2, with the quantities that test them."""

    def make_dqn_reader(experiment: str) -> tuple[MetricReader, list]:
        read, values = results.make_reader(experiment)
        return lambda metric, value: read(metric, _DQN, value), values

    yield from _list_weight_claims(*make_dqn_reader("fig3-weight"))
    yield from _list_learning_claims(results)
    yield from _list_feedback_claims(*results.make_reader("fig5-feedback"))
    yield from _list_value_claims(results)
    yield from _list_order_claims(*results.make_reader(TABLE_2))
    yield from _list_input_noise_claims(*make_dqn_reader("fig6-7-input-noise"))
    yield from _list_feedback_noise_claims(*make_dqn_reader("fig8-9-feedback-noise"))


def _list_weight_claims(read: MetricReader, weights: list[float]) -> Iterator[Claim]:
    claim = functools.partial(Claim, "Fig. 3")
    small, large = min(x for x in weights if x), max(weights)
    rates = {x: read(_V2V, x) + 0.1 * read(_V2I, x) for x in weights}
    text = "A weight of 8e5 puts the priority link's interference below the others'"
    yield claim(text, "lower", "dB below", read(_GAP, _WEIGHT), POSITIVE)
    text = "It keeps the weighted sum rate of no weight"
    yield claim(text, "kept", "%", compute_gain_pct(rates[_WEIGHT], rates[0]), Range(-_RATE_PCT))
    text = f"A weight of {small:.0e} sets the priority link apart less"
    yield claim(text, "less", "dB", read(_GAP, small) - read(_GAP, _WEIGHT), NEGATIVE)
    text = f"A weight of {large:.0e} lowers the weighted sum rate"
    yield claim(text, "much lower", "%", compute_gain_pct(rates[large], rates[_WEIGHT]), NEGATIVE)


def _list_learning_claims(results: Results) -> Iterator[Claim]:
    point = results.get_point("fig4-learning", _DQN)
    first, *_, previous, last = compute_window_rewards(point, 10).values()
    text = "The reward rises, from the first tenth of training to the last"
    yield Claim("Fig. 4", text, "rises", "a slot", last - first, POSITIVE)
    text = "It has settled over the last two tenths"
    yield Claim("Fig. 4", text, "converges", "%", compute_gain_pct(last, previous), _SAME_RATE)


def _list_feedback_claims(read: MetricReader, counts: list[int]) -> Iterator[Claim]:
    claim, best = functools.partial(Claim, "Fig. 5"), _FEEDBACK_VALUES

    def compare(metric: str, count: int, rival_count: int) -> Quantity:
        return read(metric, _DQN, count) - read(metric, _DQN, rival_count)

    gaps = {f"against {x}": compare(_PRIORITY, best, x) for x in counts if x != best}
    yield claim("Three values give the least priority interference", "least", "dB", gaps, NEGATIVE)
    gap = read(_COMMON, _DQN, best) - read(_COMMON, "c-decision", best)
    text = "With three, a common link has less interference than under C-Decision"
    yield claim(text, "a little less", "dB", gap, NEGATIVE)
    fewer, *_, more = (x for x in counts if x > best)
    gaps = {"priority": compare(_PRIORITY, more, fewer), "common": compare(_COMMON, more, fewer)}
    text = f"From {fewer} values to {more}, the interference stays the same"
    yield claim(text, "unchanged", "dB", gaps, _SAME_LEVEL)


def _list_value_claims(results: Results) -> Iterator[Claim]:
    (read,), claim = results.make_reader(TABLE_2), functools.partial(Claim, "Table 2")
    units = get_paper_units(results.get_point(TABLE_2, _DQN).scenario)
    for scheme, (*rates, level_db) in _STATED.items():
        for (metric, name), stated in zip(_RATES.items(), rates, strict=True):
            rate, limits = read(metric, scheme), Range.from_centre(stated, stated * _RATE_PCT / 100)
            yield claim(f"{scheme}: {name}", str(stated), "", rate * units[metric][1], limits)
        levels = {"interference at any link": (_read_mean_level(read, scheme), level_db)}
        if scheme == _DQN:
            levels = {
                "interference at the priority link": (read(_PRIORITY, scheme), _STATED_PRIORITY_DB),
                "interference at a common link": (read(_COMMON, scheme), level_db),
            }
        for name, (level, stated_db) in levels.items():
            limits = Range.from_centre(stated_db, _LEVEL_DB)
            yield claim(f"{scheme}: {name}", str(stated_db), "", level + units[_COMMON][2], limits)


def _list_order_claims(read: MetricReader) -> Iterator[Claim]:
    claim = functools.partial(Claim, "Table 2")
    text = "The priority link's interference is below the common links'"
    yield claim(text, "14.2 dB", "dB below", read(_GAP, _DQN), Range(_GAIN_FRACTION * 14.2))
    ratio, limits = read(_V2V, _DQN) / read(_V2V, "random"), Range(1 + _GAIN_FRACTION * 1.54)
    yield claim("V2V rate over random's", "2.54 times", "times", ratio, limits)
    for metric, rival, stated in _STATED_GAINS_PCT:
        gain = compute_gain_pct(read(metric, _DQN), read(metric, rival))
        text = f"{_RATES[metric]} over {rival}'s"
        yield claim(text, f"+{stated} %", "%", gain, Range(_GAIN_FRACTION * stated))
    for scheme, rival in _STATED_ORDERS:
        for metric, name in _RATES.items():
            gain = compute_gain_pct(read(metric, scheme), read(metric, rival))
            yield claim(f"{scheme} beats {rival} in {name}", "higher", "%", gain, POSITIVE)
    for rival in list(_STATED)[1:]:
        gap = read(_COMMON, _DQN) - _read_mean_level(read, rival)
        text = f"A common link has less interference than a link under {rival}"
        yield claim(text, "less", "dB", gap, NEGATIVE)
    for scheme in ("c-decision", "solen"):
        gap = _read_mean_level(read, scheme) - _read_mean_level(read, "random")
        yield claim(f"{scheme} has less interference than random", "less", "dB", gap, NEGATIVE)


def _read_mean_level(read: MetricReader, scheme: str) -> Quantity:
    """Return the mean over all four links, which the paper gives for a scheme without classes."""
    priority, common = (10 ** (read(x, scheme) / 10) for x in (_PRIORITY, _COMMON))
    return 10 * np.log10((priority + 3 * common) / 4)


def _list_input_noise_claims(read: MetricReader, levels: list) -> Iterator[Claim]:
    claim = functools.partial(Claim, "Fig. 6")
    yield from _list_interference_claims("Fig. 6", read, levels)
    changes = {f"{x} dB": read(_COMMON, x) - read(_COMMON, "off") for x in levels[1:]}
    text = "The common links' interference stays the same"
    yield claim(text, "unchanged", "dB", changes, _SAME_LEVEL)
    change = read(_GAP, levels[-1]) - read(_GAP, "off")
    yield claim("The priority link's advantage shrinks", "shrinks", "dB", change, NEGATIVE)
    yield from _list_rate_claims("Fig. 7", read, levels[-1], {_V2I: (3, 56.78), _V2V: (10, 82.04)})


def _list_feedback_noise_claims(read: MetricReader, levels: list) -> Iterator[Claim]:
    claim = functools.partial(Claim, "Fig. 8")
    yield from _list_interference_claims("Fig. 8", read, levels)
    change = read(_COMMON, levels[-1]) - read(_COMMON, 10)
    yield claim("The common links' is steady past 10 dB", "steady", "dB", change, _SAME_LEVEL)
    gaps = {f"{x} dB": read(_GAP, x) for x in levels[1:] if x > 3}
    text = "Past 3 dB, the priority link is like the others"
    yield claim(text, "alike", "dB below", gaps, _SAME_LEVEL)
    yield from _list_rate_claims("Fig. 9", read, levels[-1], {_V2I: (10, 85.55), _V2V: (10, 57.59)})


def _list_interference_claims(source: str, read: MetricReader, levels: list) -> Iterator[Claim]:
    claim = functools.partial(Claim, source)
    rise, late_rise = (read(_PRIORITY, levels[-1]) - read(_PRIORITY, x) for x in ("off", 10))
    text = f"At {levels[1]} dB of noise, the priority link keeps an advantage"
    yield claim(text, "keeps", "dB below", read(_GAP, levels[1]), POSITIVE)
    yield claim("Its interference rises with the noise", "rises", "dB", rise, POSITIVE)
    yield claim("It is steady past 10 dB", "steady", "dB", late_rise, _SAME_LEVEL)


def _list_rate_claims(
    figure: str, read: MetricReader, max_db: int, stated: dict
) -> Iterator[Claim]:
    """`stated` has the noise level past which each rate is steady, and the percentage retained."""
    claim = functools.partial(Claim, figure)
    retained = {metric: 100 * read(metric, max_db) / read(metric, "off") for metric in stated}
    for metric, (steady_db, percent) in stated.items():
        text = f"The {_RATES[metric]} falls with the noise"
        yield claim(text, "falls", "%", retained[metric] - 100, NEGATIVE)
        change = compute_gain_pct(read(metric, max_db), read(metric, steady_db))
        yield claim(f"It is steady past {steady_db} dB", "steady", "%", change, _SAME_RATE)
        text = f"The share of the {_RATES[metric]} that is left at {max_db} dB"
        limits = Range.from_centre(percent, _RATE_PCT)
        yield claim(text, f"{percent} %", "%", retained[metric], limits)
    text = "The V2I rate suffers less than the V2V rate"
    yield claim(text, "less", "points", retained[_V2I] - retained[_V2V], POSITIVE)
