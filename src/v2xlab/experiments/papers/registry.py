"""The papers that `reproduce` knows, and the tables that each adds to those of its study."""

from collections import Counter

import pandas as pd

from v2xlab.evaluation.jackknife import NO_VERDICT
from v2xlab.experiments.papers import amarl, priority
from v2xlab.experiments.papers.claims import CLOSE, FAILS, HOLDS
from v2xlab.experiments.papers.units import to_paper_units
from v2xlab.experiments.results import Results

PAPERS = {"amarl": amarl.list_claims, "priority": priority.list_claims}


def check_claims(paper: str, results: Results, tables: dict[str, pd.DataFrame]) -> str:
    """Add the paper's tables to `tables`, and return a sentence that counts the verdicts."""
    if paper == "priority":
        rows = tables["results"][tables["results"]["experiment"] == priority.TABLE_2]
        scenario = results.get_point(priority.TABLE_2, "random").scenario
        tables["paper_units"] = to_paper_units(rows.dropna(axis=1), scenario)
    tables["claims"] = pd.DataFrame(claim.check() for claim in PAPERS[paper](results))
    counts, seed_count = Counter(tables["claims"]["verdict"]), len(results.study.heading.seeds)
    return (
        f"Of {counts.total()} claims, {counts[HOLDS]} hold, {counts[FAILS]} do not, and "
        f"{counts[CLOSE]} are too close to call, with {seed_count} training "
        f"{'seed' if seed_count == 1 else 'seeds'}."
    ) + (f" Another {counts[NO_VERDICT]} have no verdict." if counts[NO_VERDICT] else "")
