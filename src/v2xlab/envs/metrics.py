"""The `Metric` protocol, which the built-in metrics and users' metrics both implement."""

import abc
import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError, suggest_name
from v2xlab.core.reductions import sum_by_group
from v2xlab.core.registry import find_plugin, trace_plugin
from v2xlab.envs.spec import EnvSpec

Estimator = Literal["mean", "proportion", "ratio", "quantile", "difference", "counts", "constant"]
_PAIRED_ESTIMATORS = ("mean", "proportion", "ratio")
_PLUGIN_ESTIMATORS = (*_PAIRED_ESTIMATORS, "quantile")


@dataclass(frozen=True)
class MetricSpec:
    """How a metric is estimated and displayed."""

    label: str
    """The title in tables and figures, without the unit."""
    unit: str = ""
    """The unit, such as `Mbps`. It is empty for a dimensionless metric."""
    estimator: Estimator = "mean"
    """`mean` has a jackknife interval, and `proportion` has Wilson's. `ratio` divides two sums over
    all drops. `quantile` has Woodruff's interval. The other values are for built-in metrics."""
    value_range: tuple[float, float] = (-math.inf, math.inf)
    """The possible values. Intervals are clipped to them, and a drop whose value is outside them
    raises `InputError`. A proportion's are always 0 to 1."""
    higher_is_better: bool | None = None
    """The direction in which rankings sort the metric, if it has one."""
    digits: int = 3
    """Decimal places in tables."""
    quantile: float = 0.5
    """For the `quantile` estimator: the probability, between 0 and 1."""
    histogram_range: tuple[float, float] | None = None
    """For the `quantile` estimator: the range that is binned. It defaults to `value_range`.
    Samples outside it count. A quantile outside it is NaN, and an interval's end is unbounded."""
    bin_count: int = 320
    """For the `quantile` estimator: the number of equal bins in that range. Samples count as
    uniform within a bin, so a quantile of discrete values is accurate to one bin's width."""
    is_db: bool = False
    """For a `mean` or a `ratio`: whether the values are linear, and the estimate is reported in
    decibels. `value_range` is then in decibels too."""
    tail: Literal["upper", "lower"] | None = None
    """The side on which close passes of vehicles give a heavy tail. With priority classes, those
    drops are oversampled. Otherwise a mean's interval is unbounded on that side."""
    distance_edges_m: tuple[int, ...] = ()
    """If the values have a first axis of distance bins: the edges of those bins."""
    sources: tuple[str, ...] = ()
    """For built-in metrics: the histogram that quantiles share, or the terms of a `difference`."""
    is_reported: bool = True
    """For built-in metrics: whether results list it. If not, it feeds constraints or figures."""

    def __post_init__(self) -> None:
        if self.estimator not in get_args(Estimator):
            hint = suggest_name(str(self.estimator), _PLUGIN_ESTIMATORS)
            raise InputError(f"Metric '{self.label}' has estimator={self.estimator!r}. {hint}")
        if self.estimator == "proportion":
            object.__setattr__(self, "value_range", (0.0, 1.0))
        if self.estimator == "quantile":
            object.__setattr__(self, "histogram_range", self.histogram_range or self.value_range)
        for name, (is_valid, rule) in self._check_fields().items():
            if not is_valid:
                raise InputError(
                    f"Metric '{self.label}' has {name}={getattr(self, name)!r}; it requires {rule}."
                )

    def _check_fields(self) -> dict[str, tuple[bool, str]]:
        """Return, by field, whether its value is valid, and the rule for it."""
        (low, high), edges_m = self.histogram_range or (0, 1), self.distance_edges_m
        has_bins = len(edges_m) > 1 and all(x < y for x, y in itertools.pairwise(edges_m))
        return {
            "value_range": (self.value_range[0] <= self.value_range[1], "(lowest, highest)"),
            "quantile": (0 < self.quantile < 1, "0 < quantile < 1"),
            "histogram_range": (-math.inf < low < high < math.inf, "a finite histogram_range"),
            "bin_count": (isinstance(self.bin_count, int) and self.bin_count > 0, "an integer > 0"),
            "is_db": (not self.is_db or self.estimator in ("mean", "ratio"), "a mean or a ratio"),
            "tail": (self.tail in (None, "upper", "lower"), "'upper', 'lower' or None"),
            "distance_edges_m": (
                not edges_m or (has_bins and self.is_paired),
                "two or more increasing edges, and a mean, a proportion or a ratio",
            ),
        }

    @property
    def title(self) -> str:
        """The label with its unit."""
        return f"{self.label} ({self.unit})" if self.unit else self.label

    @property
    def is_paired(self) -> bool:
        """Whether it is a reported sum over drops, so that differences can be paired by drop."""
        return self.is_reported and self.estimator in _PAIRED_ESTIMATORS


class Histogram(NamedTuple):
    """The output for a `quantile`. Samples may have weights, so counts need not be integers."""

    counts: Float[Array, "1+bin drop"]
    """The samples below `histogram_range`, followed by those in each bin."""
    total: Float[Array, " drop"]
    """All samples, including those above the range."""


class BinIndices(eqx.Module):
    """The output for `counts`: the bin of each sample. The counts are pooled over drops."""

    index: Int[Array, "... drop"]
    bin_count: int = eqx.field(static=True)


class Metric(abc.ABC):
    """A statistic of one episode, accumulated slot by slot. Its methods are compiled by JAX.

    A subclass sets `spec` and is registered with `@v2xlab.plugin("metric")`.

    Attributes:
        scenario: The settings. In `init`, `update` and `compute` their floats are arrays.
        env_spec: The static properties of the environment.
    """

    spec: ClassVar[MetricSpec]

    def __init__(self, scenario: Scenario, env_spec: EnvSpec) -> None:
        self.scenario, self.env_spec = scenario, env_spec

    @abc.abstractmethod
    def init(self, agent_count: int, drop_count: int) -> Any:
        """Return the state at the start of an episode, as a pytree of arrays."""

    @abc.abstractmethod
    def update(self, state: Any, record: Any) -> Any:
        """Return the state after one slot, with the same shapes, given its `SlotRecord`."""

    @abc.abstractmethod
    def compute(self, state: Any) -> Any:
        """Return the episode's values, shaped `[..., drop]`. Leading axes are pooled.

        For a `ratio`, and optionally for a `mean` or `proportion`, return the pair
        `(numerators, denominators)`. For a `quantile`, return the samples; NaN is not counted.
        """


class MetricGroup(Metric):
    """Metrics that share one state. `compute` returns their outputs by name."""

    @abc.abstractmethod
    def list_specs(self) -> dict[str, MetricSpec]:
        """Return the specs by name. It requires a scenario whose floats are not traced."""


class PluginMetric(MetricGroup):
    """A user's metric under its registered name, with its outputs validated."""

    def __init__(self, name: str, scenario: Scenario, env_spec: EnvSpec) -> None:
        metric_class = find_plugin("metric", name)
        is_metric = isinstance(metric_class, type) and issubclass(metric_class, Metric)
        spec = getattr(metric_class, "spec", None)
        if not (is_metric and isinstance(spec, MetricSpec)):
            raise InputError(
                f"Metric '{name}' must be a subclass of v2xlab.Metric with a class attribute "
                "spec = v2xlab.MetricSpec(...)."
            )
        if spec.sources or not spec.is_reported or spec.estimator not in _PLUGIN_ESTIMATORS:
            raise InputError(
                f"Metric '{name}' must be a reported mean, proportion, ratio or quantile with no "
                f"sources; got {spec.estimator=}, {spec.is_reported=} and {spec.sources=}."
            )
        with trace_plugin("metric", name):
            self._name, self._spec, self._metric = name, spec, metric_class(scenario, env_spec)

    def list_specs(self) -> dict[str, MetricSpec]:
        return {self._name: self._spec}

    def init(self, agent_count: int, drop_count: int) -> Any:
        self._drop_count = drop_count
        with trace_plugin("metric", self._name):
            return jax.tree.map(jnp.asarray, self._metric.init(agent_count, drop_count))

    def update(self, state: Any, record: Any) -> Any:
        with trace_plugin("metric", self._name):
            updated = self._metric.update(state, record)
        return match_state(f"Metric '{self._name}'", state, updated)

    def compute(self, state: Any) -> dict[str, Any]:
        with trace_plugin("metric", self._name):
            output = self._metric.compute(state)
        estimator, is_pair = self._spec.estimator, isinstance(output, tuple)
        parts = jnp.broadcast_arrays(*(jnp.float32(x) for x in (output if is_pair else [output])))
        allowed_counts = {"ratio": (2,), "quantile": (1,)}.get(estimator, (1, 2))
        shape, bin_count = parts[0].shape, len(self._spec.distance_edges_m) - 1
        if (
            len(parts) not in allowed_counts
            or shape[-1:] != (self._drop_count,)
            or (bin_count > 0 and shape[:-1][:1] != (bin_count,))
        ):
            expected = "a pair of arrays" if estimator == "ratio" else "an array"
            axes = f"{bin_count} distance bins, " * (bin_count > 0)
            raise InputError(
                f"Metric '{self._name}' has estimator='{estimator}', so compute must return "
                f"{expected} shaped [{axes}..., drop] with {self._drop_count} drops; got "
                f"{len(parts)} of shape {shape}."
            )
        if estimator == "quantile":
            return {self._name: _bin_samples(parts[0], self._spec)}
        return {self._name: tuple(parts) if len(parts) == 2 else parts[0]}


def match_state(owner: str, state: Any, updated: Any) -> Any:
    """Return `updated` in the dtypes of `state`. Raise `InputError` if a loop cannot carry it."""
    structure: Any = jax.tree.structure(state)
    if structure == jax.tree.structure(updated) and all(
        jnp.shape(new) == old.shape and jnp.result_type(old, new) == old.dtype
        for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(updated), strict=True)
    ):
        return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), state, updated)
    expected, actual = (jax.tree.map(jax.typeof, x) for x in (state, updated))
    raise InputError(
        f"{owner} must keep the shapes and dtypes of its state: init gives {expected}, and update "
        f"gives {actual}."
    )


def _bin_samples(samples: Float[Array, "... drop"], spec: MetricSpec) -> Histogram:
    assert spec.histogram_range
    (low, high), samples = spec.histogram_range, samples.reshape(-1, samples.shape[-1])
    bin_index = jnp.clip((samples - low) * (spec.bin_count / (high - low)), 0, spec.bin_count - 1)
    row = jnp.where(samples < low, 0, 1 + bin_index.astype(jnp.int32))
    counts = sum_by_group(jnp.float32(samples <= high), row, 1 + spec.bin_count)
    return Histogram(counts, jnp.float32(~jnp.isnan(samples)).sum(axis=0))
