"""`evaluate`: several policies on the same test drops, in this process and with nothing stored."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from v2xlab.config.loading import DEFAULT_SCENARIO, Overrides, ScenarioSource, load_scenario
from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError, require_range
from v2xlab.core.jit import use_float32
from v2xlab.core.progress import make_progress_bars
from v2xlab.core.random import MAX_SEED, CounterRng, Split, SplitRng
from v2xlab.core.registry import reload_edited_plugins
from v2xlab.envs.factory import get_env_spec
from v2xlab.evaluation.close_passes import UNWEIGHTED, sample_close_passes
from v2xlab.evaluation.measurement import measure_policies
from v2xlab.evaluation.results import Evaluation, build_evaluation, require_policy_name
from v2xlab.evaluation.summary import (
    PolicyMeasurement,
    list_reference_policies,
    list_result_specs,
)
from v2xlab.policies.base import Policy
from v2xlab.training.policy_sources import (
    PolicySource,
    get_policy_label,
    prepare_policy,
    resolve_policy,
)
from v2xlab.training.runs import Run

MAX_DROPS = 2_000_000_000

Scheme = PolicySource | Sequence[PolicySource]
"""One policy, or one for each training seed."""
Policies = PolicySource | Sequence[PolicySource] | Mapping[str, Scheme]
ResolvedPolicy = str | Run | Policy


@use_float32
def evaluate(
    policies: Policies,
    scenario: ScenarioSource | None = None,
    *,
    overrides: Overrides = None,
    drops: int | None = None,
    seed: int = 0,
    reference: str | None = None,
    progress: bool = True,
) -> Evaluation:
    """Evaluate policies on the same test drops and the same fading.

    Args:
        policies: One policy, a list, or a mapping from names. A policy is a built-in name, a run or
            its directory, `package.module:name`, a `Policy`, or a NumPy function of the view. In a
            mapping, a list holds one policy for each training seed of a scheme, and the scheme's
            intervals then cover those seeds.
        scenario: A preset's name, a TOML file or a `Scenario`. It defaults to the scenario of the
            first run, or else to `urban`.
        overrides: Settings to change, by dotted key.
        drops: The number of test drops. It defaults to 1000, or to 20 under broadcast. With
            priority classes, about as many drops with close passes are simulated beside them.
        seed: The seed of the test drops.
        reference: The scheme that differences are taken from. It defaults to `random` if that is
            present, or else to the first.
        progress: Whether to show a progress bar on stderr.
    """
    reload_edited_plugins()
    schemes = resolve_schemes(policies)
    sources = [(name, source) for name, each in schemes.items() for source in each]
    if scenario is None:
        scenario = next((x.scenario for _, x in sources if isinstance(x, Run)), DEFAULT_SCENARIO)
    resolved = load_scenario(scenario, overrides)
    drops = get_env_spec(resolved).default_drop_count if drops is None else drops
    check_sampling(drops, seed)
    list_result_specs(resolved)  # It rejects a faulty metric plugin before any simulation.
    reference = reference or ("random" if "random" in schemes else next(iter(schemes)))
    require_policy_name(reference, schemes)

    builtins = [source for _, source in sources if isinstance(source, str)]
    sources += [(name, name) for name in list_reference_policies(resolved) if name not in builtins]
    root = CounterRng.from_seed(seed, Split.TEST)
    prepared = [(name, *prepare_policy(resolved, source)) for name, source in sources]
    with make_progress_bars(progress) as bars:
        task = bars.add_task("evaluate", total=None, status="drops x policies")

        def on_progress(drop_count: int, total: int) -> None:
            bars.update(task, advance=drop_count, total=total)

        measured = measure_prepared(resolved, prepared, root, drops, on_progress)
    remaining = iter(measured)
    measurements = {name: [next(remaining) for _ in each] for name, each in schemes.items()}
    references = {x: y for (_, x), y in zip(sources, measured, strict=True) if isinstance(x, str)}
    return build_evaluation(resolved, seed, measurements, references, reference)


def measure_prepared(
    scenario: Scenario,
    prepared: Sequence[tuple[str, Policy, list[str]]],
    root: SplitRng,
    drop_count: int,
    on_progress: Callable[..., None],
) -> list[PolicyMeasurement]:
    """Measure policies on the drops of `root`. Each has a name and the notes of `prepare_policy`.

    `on_progress` receives the drops of each finished batch, and the number of all as `total`.
    """
    sample = sample_close_passes(scenario, root, drop_count) if scenario.priority else UNWEIGHTED
    total = (drop_count + len(sample.added_index)) * len(prepared)
    accumulators = measure_policies(
        scenario,
        [(name, policy) for name, policy, _ in prepared],
        root,
        drop_count,
        episode_count=scenario.mobility.episodes_per_drop,
        close_passes=sample,
        on_progress=functools.partial(on_progress, total=total),
    )
    return [
        PolicyMeasurement(sums, policy.view, float(policy.signalling_bits(scenario)), notes, policy)
        for sums, (_, policy, notes) in zip(accumulators, prepared, strict=True)
    ]


def resolve_schemes(policies: Policies) -> dict[str, list[ResolvedPolicy]]:
    """Return each scheme's policies by its name, with runs opened and modules imported."""
    if isinstance(policies, str | Path | Run) or callable(policies):
        policies = [policies]
    if not policies:
        raise InputError("Name at least one policy.")
    if not isinstance(policies, Mapping):
        named: dict[str, Scheme] = {}
        for position, source in enumerate(policies, start=1):
            if isinstance(source, list | tuple):
                raise InputError("A list of one policy per seed needs a name: pass {name: [...]}.")
            name = get_policy_label(source)
            named[f"{name} ({position})" if name in named else name] = source
        policies = named
    schemes = {}
    for name, scheme in policies.items():
        sources: Any = scheme if isinstance(scheme, list | tuple) else [scheme]
        if not sources:
            raise InputError(f"The scheme '{name}' has no policy.")
        schemes[name] = list(map(resolve_policy, sources))
    return schemes


def check_sampling(drops: int, seed: int) -> None:
    require_range("drops", drops, 2, MAX_DROPS)
    require_range("seed", seed, 0, MAX_SEED)
