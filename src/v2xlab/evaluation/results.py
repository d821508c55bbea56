"""`Evaluation`: the results of several schemes on one set of drops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError, require_range, suggest_name
from v2xlab.core.jit import compile_program, use_float32
from v2xlab.core.random import CounterRng, Split
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import make_environment
from v2xlab.envs.metrics import MetricSpec
from v2xlab.evaluation.accumulator import MAX_STORED_DROPS
from v2xlab.evaluation.jackknife import Estimate, Quantities, estimate_metrics
from v2xlab.evaluation.measurement import MAX_DROP_BYTES
from v2xlab.evaluation.statistics import subtract_results
from v2xlab.evaluation.summary import (
    PolicyMeasurement,
    PolicyResult,
    list_result_specs,
    summarise_scheme,
)
from v2xlab.mobility.scenes import load_scenes
from v2xlab.policies.base import Policy
from v2xlab.policies.numpy_policy import bind_python_policy
from v2xlab.policies.rollout import rollout_episode

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Evaluation:
    """Results on one set of drops. `evaluation["random"]` gives that policy's metrics."""

    scenario: Scenario = field(repr=False)
    """The settings."""
    drops: int
    """The number of test drops."""
    seed: int
    """The seed of the test drops."""
    results: list[PolicyResult]
    """One for each scheme."""
    reference: str
    """The scheme that reported differences are taken from."""
    specs: dict[str, MetricSpec] = field(repr=False)
    """The label, unit and estimator of each metric."""
    measurements: Mapping[str, Sequence[PolicyMeasurement]] = field(repr=False, compare=False)
    """Each scheme's sums, one for each of its training seeds."""
    quantities: dict[str, Quantities] = field(repr=False, compare=False)
    """Each scheme's metrics, in the form from which further intervals are computed."""
    notes: list[str] = field(default_factory=list)
    """What a reader must know of the scenario, such as the trace that the drops came from."""

    def __getitem__(self, policy: str) -> dict[str, Estimate]:
        require_policy_name(policy, self.measurements)
        return self.results[list(self.measurements).index(policy)].metrics

    @property
    def policies(self) -> dict[str, Policy]:
        """Each scheme's policy as it was simulated. Of several training seeds, it is the first."""
        return {name: x[0].policy for name, x in self.measurements.items() if x[0].policy}

    def difference(self, policy: str, reference: str | None = None) -> dict[str, Estimate]:
        """Return `policy` minus `reference`, paired by drop. Quantiles and gaps are omitted."""
        names = policy, reference or self.reference
        first, second = (self.quantities[require_policy_name(x, self.quantities)] for x in names)
        return estimate_metrics(subtract_results(first, second, self.specs, self.drops))

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        differences = [
            {
                "policy": result.policy,
                "reference": self.reference,
                "metrics": {k: asdict(v) for k, v in self.difference(result.policy).items()},
            }
            for result in self.results
            if result.policy != self.reference
        ]
        document = {
            "scenario": self.scenario.name,
            "drops": self.drops,
            "seed": self.seed,
            "results": [asdict(result) for result in self.results],
            "differences": differences,
            "notes": self.notes,
            "settings": self.scenario.model_dump(mode="json"),
        }
        return _replace_non_finite(document)

    def table(self) -> "pd.DataFrame":
        """Return a DataFrame with one row for each scheme and metric."""
        import pandas as pd  # It is slow to import, and the command line does not need it.

        return pd.DataFrame(
            {"policy": result.policy, "view": result.view, "metric": name, **asdict(estimate)}
            for result in self.results
            for name, estimate in result.metrics.items()
        )

    def tabulate_drops(self) -> "pd.DataFrame":
        """Return a DataFrame with one row for each scheme, training seed and test drop.

        The columns are `policy`, `seed_index`, `drop` and every mean, proportion and ratio. NaN
        means that a drop has no data for a ratio. It requires at most 100,000 drops.
        """
        import pandas as pd

        require_range("For a table of single drops, drops", self.drops, 2, MAX_STORED_DROPS)
        metrics = [name for name, spec in self.specs.items() if spec.is_paired]
        tables = (
            pd.DataFrame(
                {"policy": name, "seed_index": seed_index, "drop": np.arange(self.drops)}
                | {x: measurement.accumulator.get_drop_values(x).astype(float) for x in metrics}
            )
            for name, measurements in self.measurements.items()
            for seed_index, measurement in enumerate(measurements)
        )
        return pd.concat(tables, ignore_index=True)

    @use_float32
    def record_slots(self, policy: str, drops: Sequence[int], *, seed_index: int = 0) -> Any:
        """Simulate some test drops again, and return what happened in every slot.

        The policy is called again. One that has its own random number generator, or a state that
        `reset` does not clear, may therefore decide differently than in the evaluation.

        Args:
            policy: The name of a scheme.
            drops: The indices of the drops, as in `tabulate_drops`.
            seed_index: Which of the scheme's policies, if it has one for each training seed.

        Returns:
            A `SlotRecord` of NumPy arrays `[slot, ..., drop]`, for the first episode of each drop.
        """
        measurements = self.measurements[require_policy_name(policy, self.measurements)]
        require_range("seed_index", seed_index, 0, len(measurements) - 1)
        indices = np.ravel(drops).tolist()
        require_range("The number of drops to record", len(indices), 1, MAX_STORED_DROPS)
        for index in indices:
            require_range("A drop's index", index, 0, self.drops - 1)
        simulated = measurements[seed_index].policy
        assert simulated
        env = make_environment(self.scenario, root=CounterRng.from_seed(self.seed, Split.TEST))
        return _collect_slot_records(env, simulated, indices)


def build_evaluation(
    scenario: Scenario,
    seed: int,
    measurements: Mapping[str, Sequence[PolicyMeasurement]],
    references: Mapping[str, PolicyMeasurement],
    reference: str,
) -> Evaluation:
    """Combine measurements on the same test drops. The arguments are as for `summarise_scheme`."""
    summaries = {k: summarise_scheme(scenario, k, x, references) for k, x in measurements.items()}
    return Evaluation(
        scenario=scenario,
        drops=measurements[reference][0].accumulator.drop_count,
        seed=seed,
        results=[result for result, _ in summaries.values()],
        reference=reference,
        specs=list_result_specs(scenario),
        measurements=measurements,
        quantities={name: quantities for name, (_, quantities) in summaries.items()},
        notes=list_scenario_notes(scenario, Split.TEST),
    )


def list_scenario_notes(scenario: Scenario, split: Split) -> list[str]:
    """Return what a reader of results on `scenario` must know."""
    notes = list(load_scenes(scenario, split).notes) if scenario.mobility.trace else []
    if scenario.feedback.feature_noise_db != "off":
        notes.append(
            "Input noise reaches only learned policies here. With feedback.input_noise_on = "
            "'readings', every policy senses through it."
        )
    return notes


def require_policy_name(name: str, schemes: Mapping[str, Any]) -> str:
    """Return `name`, or raise `InputError` if it is not a key of `schemes`."""
    if name not in schemes:
        raise InputError(f"'{name}' is not among the policies. {suggest_name(name, schemes)}")
    return name


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so an undefined mean or an unbounded end becomes null."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _collect_slot_records(env: Environment, policy: Policy, drop_indices: Sequence[int]) -> Any:
    """Return the first episode of each drop as a `SlotRecord` of arrays `[slot, ..., drop]`."""
    batch_size = env.spec.max_batch_size or len(drop_indices)
    batches = np.asarray(drop_indices, np.uint32).reshape(-1, batch_size)
    program = compile_program(_record_batch, env, policy, batches[0])
    if (needed_bytes := program.memory_bytes * len(batches)) > MAX_DROP_BYTES:
        raise InputError(
            f"The records of {len(drop_indices)} drops need {needed_bytes / 2**30:.1f} GiB; the "
            f"limit is {MAX_DROP_BYTES / 2**30:.0f} GiB. Request fewer drops at a time."
        )
    records = []
    for batch in batches:
        with bind_python_policy(policy):
            records.append(jax.device_get(program.run(batch)))
    # A field with only the slot axis is the same in every drop.
    return jax.tree.map(lambda *x: np.concatenate(x, axis=-1) if x[0].ndim > 1 else x[0], *records)


def _record_batch(env: Environment, policy: Policy, drop_index: Array) -> Any:
    drop = env.create_drops(env.root.fold(drop_index))
    return rollout_episode(env, policy, drop, lambda step: step.record)[1]
