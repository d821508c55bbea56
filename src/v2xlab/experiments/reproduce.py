"""`reproduce`: a paper's study, with a verdict on each of its claims."""

import functools
from pathlib import Path
from typing import Any

from v2xlab.core.errors import InputError, require_range, suggest_name
from v2xlab.experiments.config import BUILTIN_STUDIES, MAX_SEEDS, load_study
from v2xlab.experiments.papers.registry import PAPERS, check_claims
from v2xlab.experiments.sweep import Sweep, run_study


def reproduce(
    paper: str,
    *,
    out: str | Path,
    budget: str = "paper",
    seeds: int | None = None,
    scheduler: Any = None,
    tensorboard: bool = False,
    progress: bool = True,
) -> Sweep:
    """Make a paper's figures and tables, and test its claims against confidence intervals.

    Args:
        paper: `amarl` or `priority`.
        out: The output directory. Its finished jobs are reused.
        budget: `paper` has the paper's training schedule, and `quick` a reduced one. For the
            paper `priority`, `short-sweeps` shortens only the training for Fig. 3 and 5.
        seeds: The number of training seeds. It defaults to that of the paper's study.
        scheduler: As for `sweep`.
        tensorboard: Whether to write the training curves for TensorBoard too.
        progress: Whether to show progress bars on stderr.

    Returns:
        The report's path and data. `tables["claims"]` has the verdicts.
    """
    if paper not in PAPERS:
        raise InputError(f"'{paper}' is not one of the papers. {suggest_name(paper, PAPERS)}")
    studies = {x.removeprefix(f"{paper}-"): x for x in BUILTIN_STUDIES if x.startswith(f"{paper}-")}
    studies["paper"] = paper
    if budget not in studies:
        raise InputError(f"'{budget}' is not a budget of {paper}. {suggest_name(budget, studies)}")
    if seeds is not None:
        require_range("seeds", seeds, 1, MAX_SEEDS)
    study = load_study({"base": studies[budget]} | ({"seeds": seeds} if seeds else {}))
    checker = functools.partial(check_claims, paper)
    return run_study(study, Path(out), scheduler, tensorboard, progress, checker)
