"""The tables that an algorithm adds to a report."""

import pandas as pd

from v2xlab.core.random import CounterRng, Split
from v2xlab.evaluation.results import Evaluation
from v2xlab.training.run_config import RunEvaluator
from v2xlab.training.runs import Run


def build_report_tables(run: Run, evaluation: Evaluation, name: str) -> dict[str, pd.DataFrame]:
    """Return the algorithm's own tables, from the first test drops of `evaluation`.

    Args:
        run: The trained or pretrained weights.
        evaluation: Only its scenario, seed and number of drops are used.
        name: The name of the scheme that `run` has in the report.
    """
    evaluator = RunEvaluator(run.run_config, evaluation.scenario)
    algorithm = run.run_config.build_algorithm()
    root = CounterRng.from_seed(evaluation.seed, Split.TEST)
    tables = algorithm.build_report_tables(run.network, evaluator, root, evaluation.drops, name)
    return {table_name: pd.DataFrame(rows) for table_name, rows in tables.items()}
