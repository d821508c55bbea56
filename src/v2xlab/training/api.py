"""`train`, and the resolution of a user's overrides into a `RunConfig`."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from v2xlab.algorithms.registry import find_algorithm
from v2xlab.config.loading import DEFAULT_SCENARIO, Overrides, ScenarioSource, load_scenario
from v2xlab.config.section import flatten_table
from v2xlab.core.directories import lock_directory
from v2xlab.core.errors import require_range
from v2xlab.core.jit import use_float32
from v2xlab.core.progress import make_progress_bars
from v2xlab.core.registry import reload_edited_plugins
from v2xlab.envs.factory import get_env_spec
from v2xlab.training import runs
from v2xlab.training.run_config import RunConfig
from v2xlab.training.runs import RUN_CONFIG, TRAIN_PREFIX, Run
from v2xlab.training.trainer import Trainer
from v2xlab.training.warm_start import resolve_warm_start


@use_float32
def train(
    algorithm: str,
    scenario: ScenarioSource | None = None,
    *,
    out: str | Path,
    overrides: Overrides = None,
    seed: int | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
) -> Run:
    """Train a learning algorithm into a run directory.

    Args:
        algorithm: The name of a built-in or registered algorithm.
        scenario: A preset's name, a TOML file or a `Scenario`. The default is `urban`.
        out: The run directory. It must be new or empty, unless `resume` is set.
        overrides: Settings by dotted key. Those that start with `train.` are the hyperparameters.
        seed: The seed of the initial weights and of the training drops. The default is 0.
        resume: Whether to continue the run in `out` from its last checkpoint. Omitted arguments
            then default to the run's own, and the others must equal them.
        tensorboard: Whether to write the learning curves in TensorBoard's format too.
        progress: Whether to show a progress bar.

    Returns:
        The finished run.

    Raises:
        InputError: If an argument is invalid, or if the run would need more than 2 GiB.
        TrainingDiverged: If a logged value or a weight becomes NaN or infinite.
    """
    reload_edited_plugins()
    directory = Path(out)
    config = make_run_config(algorithm, scenario, overrides, seed, directory if resume else None)
    trainer = Trainer(config, directory, tensorboard)
    with ExitStack() as stack:

        def lock_run() -> None:
            stack.enter_context(lock_directory(directory, RUN_CONFIG, resume=resume))
            if (directory / RUN_CONFIG).exists():
                trainer.require_same_run()

        if is_existing := directory.exists():
            lock_run()
        if not trainer.finished:
            bars = stack.enter_context(make_progress_bars(progress))
            task = bars.add_task(algorithm, total=config.settings.episodes, status="compiling")
            trainer.compile()
        if not is_existing:  # Only now, so that a refused run leaves no directory.
            lock_run()
        while not trainer.finished:
            trainer.advance()
            bars.update(task, completed=trainer.episode, status=trainer.status)
    return runs.open_run(directory)


def make_run_config(
    algorithm: str,
    scenario: ScenarioSource | None,
    overrides: Overrides,
    seed: int | None,
    resumed: Path | None,
) -> RunConfig:
    """Return the requested run. If the directory `resumed` holds a run, that gives the defaults."""
    algorithm_class = find_algorithm(algorithm)
    stored = runs.read_run_config(resumed) if resumed and (resumed / RUN_CONFIG).exists() else None
    scenario_overrides, values = split_overrides(overrides)
    if scenario is None:
        scenario = stored.scenario if stored else DEFAULT_SCENARIO
    if seed is None:
        seed = stored.seed if stored else 0
    resolved = load_scenario(scenario, scenario_overrides)
    spec, defaults = get_env_spec(resolved), dict(algorithm_class.defaults)
    if spec.max_batch_size:  # An algorithm's defaults assume many small drops.
        defaults |= {"parallel_episodes": 1, "validation_drops": spec.default_drop_count}
    if start_from := values.get("start_from"):
        values["start_from"], inherited = resolve_warm_start(algorithm, resolved, str(start_from))
        defaults |= inherited
    if stored and stored.algorithm == algorithm:
        defaults = flatten_table(stored.settings.model_dump())
    settings = runs.validate_settings(algorithm, defaults | values)
    # Pydantic does not validate defaults, and run.json with an invalid one could not be opened.
    settings = runs.validate_settings(algorithm, settings.model_dump(mode="json", warnings=False))
    config = RunConfig(algorithm, seed, resolved, settings)
    if spec.max_batch_size:
        subject = f"In scenario '{resolved.name}', train.parallel_episodes"
        require_range(subject, settings.parallel_episodes, 1, spec.max_batch_size)
    if not stored:
        settings.check_scenario(resolved)
    return config


def split_overrides(overrides: Overrides) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the scenario's overrides, and the `train.*` overrides without their prefix."""
    values = flatten_table(overrides or {})
    train_keys = [key for key in values if key.startswith(TRAIN_PREFIX)]
    return values, {key.removeprefix(TRAIN_PREFIX): values.pop(key) for key in train_keys}


def select_algorithm_overrides(
    algorithm: str, values: Mapping[str, Any], algorithms: Iterable[str]
) -> Overrides:
    """Return the `train.*` overrides in `values` for `algorithm`, which is one of `algorithms`.

    It omits the settings that only others have, and keeps unknown ones so that they are refused.
    """
    known = {key for name in algorithms for key in find_algorithm(name).settings_class.model_fields}
    own = find_algorithm(algorithm).settings_class.model_fields
    return {TRAIN_PREFIX + k: v for k, v in values.items() if k in own or k not in known}
