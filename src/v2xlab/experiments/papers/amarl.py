"""The claims in Section 4 of the AMARL paper."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from v2xlab.evaluation.jackknife import Quantity
from v2xlab.experiments.papers.claims import NEGATIVE, POSITIVE, Claim, Range, compute_gain_pct
from v2xlab.experiments.results import MetricReader, Results

_V2I, _DELIVERY = "v2i_sum_rate_mbps", "delivery_probability"
_METRICS = {_V2I: ("V2I rate", "Mbps"), _DELIVERY: ("delivery", "points")}
# The paper gives no tolerances. These define "close", in percent and in percentage points.
_RATE_PCT, _DELIVERY_POINTS = 5.0, 2.0
_CLOSE_RATE, _CLOSE_DELIVERY = Range(-_RATE_PCT), Range(-_DELIVERY_POINTS)
_ABLATED = "amarl-no-attention"
_STATED_FALLS = {35: 5.25, 33: 4.25}


def list_claims(results: Results) -> Iterator[Claim]:
    """Yield the claims on Fig. 5 to 8, with the quantities that test them."""

    def make_reader(experiment: str) -> tuple[Any, ...]:
        read, *axes = results.make_reader(experiment)
        return lambda metric, *x: read(metric, *x) * (100 if metric == _DELIVERY else 1), *axes

    yield from _list_payload_claims(*make_reader("fig5-payload"))
    yield from _list_power_claims(*make_reader("fig6-power"))
    yield from _list_speed_claims(*make_reader("fig7-speed"))
    yield from _list_attention_claims(*make_reader("fig8-attention"))


def _compare_points(
    read: MetricReader, payloads: list, metric: str, keys: list, rival: list, op: Any = np.subtract
) -> dict[str, Quantity]:
    """Apply `op` at each payload. `keys` and `rival` hold a scheme and the other axes' values."""
    return {f"{x} B": op(read(metric, *keys, x), read(metric, *rival, x)) for x in payloads}


def _list_payload_claims(read: MetricReader, payloads: list[int]) -> Iterator[Claim]:
    claim = functools.partial(Claim, "Fig. 5")
    compare = functools.partial(_compare_points, read, payloads)
    for metric, (name, unit) in _METRICS.items():
        changes = {
            x: read(metric, x, payloads[-1]) - read(metric, x, payloads[0])
            for x in ("amarl", "amarl-23dBm", _ABLATED, "meta-rl", "random", "brute-force")
        }
        change, limits = changes.pop("brute-force"), _CLOSE_DELIVERY
        text = f"The {name} falls with the payload, for all but brute force"
        yield claim(text, "falls", unit, changes, NEGATIVE)
        if metric == _V2I:
            change = 100 * change / read(metric, "brute-force", payloads[0])
            unit, limits = "%", _CLOSE_RATE
        yield claim(f"Brute force's {name} does not fall", "no fall", unit, change, limits)

    for scheme, subject in (("amarl", "AMARL"), ("amarl-23dBm", "At 23 dBm too, AMARL")):
        text = f"{subject} has a higher V2I rate than meta-RL"
        yield claim(text, "higher", "Mbps", compare(_V2I, [scheme], ["meta-rl"]), POSITIVE)
    gains = compare(_V2I, ["amarl"], ["brute-force"], compute_gain_pct)
    yield claim("AMARL's V2I rate is near brute force's", "close", "%", gains, _CLOSE_RATE)
    gains = compare(_DELIVERY, ["amarl"], ["meta-rl"])
    yield claim("AMARL's delivery is near meta-RL's", "close", "points", gains, _CLOSE_DELIVERY)
    for metric, (name, unit) in _METRICS.items():
        gains = compare(metric, ["amarl"], ["random"])
        yield claim(f"AMARL beats random in {name}", "higher", unit, gains, POSITIVE)
    for metric, (name, unit) in _METRICS.items():
        gains = compare(metric, ["amarl"], [_ABLATED])
        yield claim(f"Attention raises the {name}", "much higher", unit, gains, POSITIVE)
    bits = compare("signalling_bits_per_slot", ["amarl"], [_ABLATED])[f"{payloads[0]} B"]
    yield claim("Attention lowers the signalling", "lower", "bits a slot", bits, NEGATIVE)


def _list_power_claims(read: MetricReader, powers: list, payloads: list) -> Iterator[Claim]:
    claim, lowest, highest = functools.partial(Claim, "Fig. 6"), powers[0], powers[-1]

    def compare(metric: str, power: int, rival: int, op: Any = np.subtract) -> dict[str, Quantity]:
        return _compare_points(read, payloads, metric, ["amarl", power], ["amarl", rival], op)

    def compute_fall(metric: str, power: int) -> Quantity:
        first, last = (read(metric, "amarl", power, payloads[index]) for index in (0, -1))
        return first - last

    for metric, (name, unit) in _METRICS.items():
        changes = {f"{x} dBm": -compute_fall(metric, x) for x in powers}
        text = f"At every power, the {name} falls with the payload"
        yield claim(text, "falls", unit, changes, NEGATIVE)
        text = f"The {name} rises with the power, from {lowest} to {highest} dBm"
        yield claim(text, "rises", unit, compare(metric, highest, lowest), POSITIVE)
    gains = {
        f"{power} dBm, {payload}": gain
        for power in powers
        if power != 33
        for payload, gain in compare(_V2I, power, 33, compute_gain_pct).items()
    }
    text = "All powers give about the V2I rate of 33 dBm"
    yield claim(text, "similar", "%", gains, Range.from_centre(0, _RATE_PCT))
    for power, stated in _STATED_FALLS.items():
        text = f"At {power} dBm, delivery falls little from the least payload to the most"
        limits = Range(high=stated + _DELIVERY_POINTS)
        yield claim(text, f"{stated} %", "points", compute_fall(_DELIVERY, power), limits)
    gains = compare(_DELIVERY, 33, 35)
    yield claim("33 dBm delivers nearly as often as 35", "close", "points", gains, _CLOSE_DELIVERY)
    sums = {x: sum(compare(_DELIVERY, 33, x).values(), Quantity(0.0)) for x in powers if x < 33}
    gains = {f"{power} dBm": total / len(payloads) for power, total in sums.items()}
    text = "Over all payloads, 33 dBm delivers more often than each lower power"
    yield claim(text, "higher", "points", gains, POSITIVE)
    gains = compare(_V2I, 23, 33, compute_gain_pct)
    yield claim("For the V2I rate, 23 dBm is as good as 33", "enough", "%", gains, _CLOSE_RATE)


def _list_speed_claims(
    read: MetricReader, speeds: list, fadings: list[str], payloads: list[int]
) -> Iterator[Claim]:
    compare = functools.partial(_compare_points, read, payloads)
    for fading in fadings:
        claim = functools.partial(Claim, f"Fig. 7, {fading} fading")
        fastest, slowest = (["amarl", speeds[index], fading] for index in (-1, 0))
        for metric, (name, unit) in _METRICS.items():
            changes = compare(metric, fastest, slowest)
            yield claim(f"The {name} falls with speed", "falls", unit, changes, NEGATIVE)
        changes = compare(_V2I, fastest, slowest, compute_gain_pct)
        yield claim("The V2I rate stays high at speed", "kept", "%", changes, _CLOSE_RATE)
        changes = compare(_DELIVERY, fastest, slowest)
        yield claim("Delivery stays high at speed", "kept", "points", changes, _CLOSE_DELIVERY)


def _list_attention_claims(read: MetricReader, speeds: list, fadings: list[str]) -> Iterator[Claim]:
    def compare(metric: str, fading: str, speed: list, rival_speed: list) -> Quantity:
        return read(metric, "amarl", speed, fading) - read(metric, _ABLATED, rival_speed, fading)

    cases = {f"{low}-{high} m/s": [low, high] for low, high in speeds}
    for fading in fadings:
        claim = functools.partial(Claim, f"Fig. 8, {fading} fading")
        for index, level, wording in ((0, "low", "higher"), (-1, "high", "a little higher")):
            gain = compare(_V2I, fading, speeds[index], speeds[index])
            text = f"Attention raises the V2I rate at {level} speed"
            yield claim(text, wording, "Mbps", gain, POSITIVE)
        gains = {name: compare(_DELIVERY, fading, x, x) for name, x in cases.items()}
        yield claim("Attention raises delivery at every speed", "higher", "points", gains, POSITIVE)
        gains = {name: compare(_DELIVERY, fading, speeds[-1], x) for name, x in cases.items()}
        text = "At top speed, AMARL delivers nearly as often as no attention does at any speed"
        yield claim(text, "close", "points", gains, _CLOSE_DELIVERY)
