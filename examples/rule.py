"""A heuristic in NumPy, evaluated on the same drops as the built-in policies.

python examples/rule.py
v2xlab compare --policy examples/rule.py:Steady
"""

import numpy as np

import v2xlab


class Steady:
    """Use the band with the least average interference, at lower power while ahead of schedule."""

    view = "partial"

    def reset(self) -> None:
        self.mean_db = 0.0
        self.rng = np.random.default_rng(0)

    def __call__(self, view: v2xlab.PartialView) -> np.ndarray:
        """The view's arrays hold a batch of drops, along their last axis."""
        sensed_db = 10 * np.log10(view.sensed_lin)  # [band, link, drop]
        self.mean_db = 0.8 * self.mean_db + 0.2 * sensed_db
        # Gumbel noise keeps links with similar measurements from choosing the same band.
        band = np.argmin(self.mean_db + self.rng.gumbel(0, 1, sensed_db.shape), axis=0)
        level = np.where(view.load < 0.5 * view.time_left, 1, 0)  # [link, drop]
        return level * len(sensed_db) + band


if __name__ == "__main__":
    result = v2xlab.evaluate([Steady(), "least-interference", "random"], "paper-amarl")
    means = result.table().pivot(index="policy", columns="metric", values="mean")
    print(means[["v2i_sum_rate_mbps", "delivery_probability"]])
