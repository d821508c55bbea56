"""The `v2xlab` command. Each subcommand calls the function of the same name.

Modules that import JAX are imported inside the commands, so that `--help` starts without it.
`enable_compilation_cache` comes first, because importing JAX through `cli.tables` is 0.3 s slower.
"""

import atexit
import gc
import io
import json
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

import v2xlab
from v2xlab.config.loading import DEFAULT_SCENARIO, parse_override
from v2xlab.core.errors import InputError, TrainingDiverged, is_out_of_space
from v2xlab.core.importing import import_user_module

if TYPE_CHECKING:
    from v2xlab.experiments.sweep import Sweep

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Scenario = Annotated[str, Option(help="A preset or a TOML file.")]
RunScenario = Annotated[
    str | None, Option(help="A preset or a TOML file. Default: the run's own, or urban.")
]
Changes = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]
Drops = Annotated[
    int | None,
    Option(help="Test drops. Default: 1000; 20 for broadcast; 3000 to compare with priority."),
]
Episodes = Annotated[int | None, Option(help="Short for --set train.episodes=N.")]
Resume = Annotated[bool, Option("--resume", help="Resume from the checkpoints in --out.")]
StudyDirectory = Annotated[Path, Option(help="Output directory. Its finished jobs are reused.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress bars.")]
TensorBoard = Annotated[bool, Option("--tensorboard", help="Also log training to TensorBoard.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler. Default: this machine's cores.")
]
Plugins = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="FILE.py",
        callback=lambda names: [import_user_module(name).__name__ for name in names or ()],
        help="Import your own algorithm, metric, reward, observation or path loss. Repeatable.",
    ),
]
_POLICY_HELP = (
    "silent, random, least-interference, best-sinr, sps, sps-lte, sps-nr, best-response, greedy, "
    "brute-force, optimum, wmmse, solen, solen-original, a pretrained algorithm, a run directory, "
    "FILE.py:name or package.module:name. NAME=A,B,C is a scheme with a policy per training seed."
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"v2xlab {version('v2xlab')}")
        raise typer.Exit


def _print_algorithms(is_requested: bool) -> None:
    if is_requested:
        from v2xlab.algorithms.registry import find_algorithm, list_algorithm_names

        for name in list_algorithm_names():
            print(f"{name:<19} {find_algorithm(name).description}")
        raise typer.Exit


@app.callback()
def _parse_options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Reinforcement learning for C-V2X resource allocation. Start with: v2xlab compare"""


@app.command()
def compare(
    scenario: Scenario = DEFAULT_SCENARIO,
    out: Annotated[Path | None, Option(help="Output directory. Default: new, in runs/.")] = None,
    algorithms: Annotated[
        list[str] | None, Option("--algorithm", help="Train this, not the defaults. Repeatable.")
    ] = None,
    no_training: Annotated[
        bool, Option("--no-training", help="Only evaluate baselines, pretrained and own policies.")
    ] = False,
    policies: Annotated[
        list[str] | None, Option("--policy", help=f"Also evaluate this. Repeatable. {_POLICY_HELP}")
    ] = None,
    _: Plugins = None,
    changes: Changes = None,
    episodes: Episodes = None,
    drops: Drops = None,
    seed: Annotated[int, Option(help="Seed of the test drops, and first training seed.")] = 0,
    seeds: Annotated[int, Option(help="Training seeds for each algorithm.")] = 1,
    resume: Resume = False,
    scheduler: Scheduler = None,
    tensorboard: TensorBoard = False,
    quiet: Quiet = False,
) -> None:
    """Train, evaluate beside the baselines, and write a report."""
    if no_training and algorithms:
        raise InputError(f"--no-training is incompatible with --algorithm {algorithms[0]}.")
    v2xlab.enable_compilation_cache()
    from v2xlab.cli.tables import print_evaluation

    comparison = v2xlab.compare(
        scenario,
        out=out,
        algorithms=[] if no_training else algorithms or None,
        policies=_parse_policies(policies or []),
        overrides=_parse_overrides(changes, episodes),
        drops=drops,
        seed=seed,
        seeds=seeds,
        resume=resume,
        scheduler=scheduler,
        tensorboard=tensorboard,
        progress=not quiet,
    )
    print_evaluation(comparison.evaluation, comparison.over_seeds)
    print(f"Report: {comparison.report}")


@app.command()
def scenarios(
    name: Annotated[str | None, Argument(help="A preset or a TOML file.")] = None,
    changes: Changes = None,
) -> None:
    """List the presets, or print one as TOML to edit."""
    if name is not None:
        print(v2xlab.scenarios(name, _parse_overrides(changes)), end="")
    elif changes:
        raise InputError("--set needs a scenario, as in: v2xlab scenarios urban --set ...")
    else:
        for preset, description in v2xlab.scenarios().items():
            print(f"{preset:<16}{description}")


@app.command()
def train(
    algorithm: Annotated[str, Argument(help="One of those that --list prints.")],
    out: Annotated[Path, Option(help="The run directory to write.")],
    scenario: RunScenario = None,
    _: Plugins = None,
    changes: Changes = None,
    episodes: Episodes = None,
    seed: Annotated[int | None, Option(help="Training seed. Default: the run's own, or 0.")] = None,
    resume: Resume = False,
    tensorboard: TensorBoard = False,
    quiet: Quiet = False,
    __: Annotated[
        bool, Option("--list", callback=_print_algorithms, help="List algorithms.")
    ] = False,
) -> None:
    """Train a policy, and save its weights and learning curves in a run directory."""
    v2xlab.enable_compilation_cache()
    run = v2xlab.train(
        algorithm,
        scenario,
        out=out,
        overrides=_parse_overrides(changes, episodes),
        seed=seed,
        resume=resume,
        tensorboard=tensorboard,
        progress=not quiet,
    )
    print(f"{run.path} holds the weights of episode {run.best_episode}.")


@app.command()
def evaluate(
    policies: Annotated[list[str], Argument(metavar="POLICY...", help=_POLICY_HELP)],
    scenario: RunScenario = None,
    _: Plugins = None,
    changes: Changes = None,
    drops: Drops = None,
    seed: Annotated[int, Option(help="Seed of the test drops.")] = 0,
    reference: Annotated[
        str | None, Option(help="Baseline of the differences. Default: random, or the first.")
    ] = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Evaluate policies on the same test drops, with confidence intervals."""
    v2xlab.enable_compilation_cache()
    from v2xlab.cli.tables import print_evaluation

    evaluation = v2xlab.evaluate(
        _parse_policies(policies),
        scenario,
        overrides=_parse_overrides(changes),
        drops=drops,
        seed=seed,
        reference=reference,
        progress=not quiet,
    )
    _print_result(evaluation, print_evaluation, as_json)


@app.command()
def budget(
    slot: Annotated[Path, Argument(metavar="SLOT.json", help="Positions and an allocation.")],
    scenario: Scenario = DEFAULT_SCENARIO,
    _: Plugins = None,
    changes: Changes = None,
    as_json: AsJson = False,
) -> None:
    """Print the link budget of one slot: path losses, interference, SINRs and rates."""
    v2xlab.enable_compilation_cache()
    from v2xlab.cli.tables import print_budget

    link_budget = v2xlab.budget(slot, scenario, overrides=_parse_overrides(changes))
    _print_result(link_budget, print_budget, as_json)


@app.command()
def trace(
    file: Annotated[Path, Argument(help="SUMO floating-car data, ns-2, or a table.")],
    scenario: Scenario = DEFAULT_SCENARIO,
    changes: Changes = None,
    out: Annotated[Path | None, Option(help="Plot it into a .png, .svg or .pdf.")] = None,
    as_json: AsJson = False,
) -> None:
    """Summarise and plot a mobility trace."""
    from v2xlab.cli.sketch import print_trace

    summary = v2xlab.trace(file, scenario, overrides=_parse_overrides(changes), out=out)
    _print_result(summary, print_trace, as_json)


@app.command()
def reproduce(
    paper: Annotated[str, Argument(help="amarl or priority.")],
    out: StudyDirectory,
    budget: Annotated[
        str,
        Option(
            help="paper: the paper's schedule. quick: reduced, a few minutes. short-sweeps: for "
            "priority, paper with the training for Fig. 3 and 5 shortened."
        ),
    ] = "paper",
    seeds: Annotated[int | None, Option(help="Training seeds. Default: the study's own.")] = None,
    scheduler: Scheduler = None,
    tensorboard: TensorBoard = False,
    quiet: Quiet = False,
) -> None:
    """Make a paper's figures and tables, and test its claims."""
    options: Any = {"scheduler": scheduler, "tensorboard": tensorboard, "progress": not quiet}
    v2xlab.enable_compilation_cache()
    _print_sweep(v2xlab.reproduce(paper, out=out, budget=budget, seeds=seeds, **options))


@app.command()
def sweep(
    study: Annotated[Path, Argument(metavar="STUDY.toml", help="Schemes, axes and seeds.")],
    out: StudyDirectory,
    _: Plugins = None,
    scheduler: Scheduler = None,
    tensorboard: TensorBoard = False,
    quiet: Quiet = False,
) -> None:
    """Run a parameter sweep, and write its figures and tables."""
    options: Any = {"scheduler": scheduler, "tensorboard": tensorboard, "progress": not quiet}
    v2xlab.enable_compilation_cache()
    _print_sweep(v2xlab.sweep(study, out=out, **options))


@app.command()
def export(
    policy: Annotated[str, Argument(help="A pretrained policy, a run directory or a baseline.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The model to write.")],
    scenario: RunScenario = None,
    _: Plugins = None,
    changes: Changes = None,
) -> None:
    """Export a policy to ONNX, from its observation to bands and powers."""
    v2xlab.enable_compilation_cache()
    for path in v2xlab.export(policy, scenario, out=out, overrides=_parse_overrides(changes)):
        print(path)


def _print_result(result: Any, print_tables: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        print_tables(result)


def _print_sweep(result: "Sweep") -> None:
    from v2xlab.cli.tables import print_tables

    print_tables(result.summary)
    print(f"Report: {result.report}")
    for failure in result.failures:
        print(f"v2xlab: failed: {failure}", file=sys.stderr)
    raise typer.Exit(1 if result.failures else 0)


def _parse_overrides(changes: list[str] | None, episodes: int | None = None) -> dict[str, Any]:
    overrides = dict(map(parse_override, changes or []))
    return overrides if episodes is None else overrides | {"train.episodes": episodes}


def _parse_policies(arguments: list[str]) -> Any:
    """Return the arguments, or a mapping by name if one is `NAME=A,B,C` and is not a path."""
    from v2xlab.training.policy_sources import get_policy_label

    schemes = [
        (match[1], match[2].split(","))
        if (match := re.fullmatch(r"([^=/\\]+)=(.+)", text)) and not _is_path(text)
        else (get_policy_label(text), [text])
        for text in arguments
    ]
    if [sources for _, sources in schemes] == [[text] for text in arguments]:
        return arguments
    for name, sources in schemes:
        if "" in sources or sum(name == other for other, _ in schemes) > 1:
            raise InputError(f"The scheme '{name}' is given twice, or has an empty policy.")
    return dict(schemes)


def _is_path(text: str) -> bool:
    return any(map(os.path.exists, (text, text.rpartition(":")[0])))


def main() -> None:
    """Configure this process, run the command, and print a user's error as one line."""
    # Importing and tracing make millions of objects and few cycles. None need visiting at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Only XLA's dumps show them.
    # Printed TOML and JSON must be parseable in any locale.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="v2xlab")
    except (InputError, TrainingDiverged, OSError) as error:
        hint = ". Finished work is kept. Free some disk space, and resume." * is_out_of_space(error)
        print(f"v2xlab: {error}{hint}", file=sys.stderr)
        sys.exit(1 if isinstance(error, OSError) else 2)
