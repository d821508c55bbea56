"""The mean SINR at which a link delivers a payload through Rayleigh block fading."""

import math

import numpy as np
from scipy.special import logsumexp, ndtri

# Quadrature nodes for the logarithm of a unit exponential, and their log-probabilities.
_LOG_FADING = np.linspace(-90, 4, 941)
_LOG_WEIGHT = _LOG_FADING - np.exp(_LOG_FADING) - logsumexp(_LOG_FADING - np.exp(_LOG_FADING))
# These bounds enclose every practical SINR, and float32 represents both.
_MIN_LOG_SINR, _MAX_LOG_SINR = -30.0, 60.0


def compute_sinr_threshold_lin(mean_se: float, block_count: int, outage: float) -> float:
    """Compute the minimum `G` with `Pr[mean of log2(1 + G x) < mean_se] <= outage`.

    The mean is over independent unit exponentials `x`, so the fading of interferers is ignored.
    Sampling cannot resolve small outage probabilities, so the tail comes from Barndorff-Nielsen's
    saddle-point approximation.

    Args:
        mean_se: The required mean spectral efficiency, in bit/s/Hz.
        block_count: The number of independently fading blocks.
        outage: The maximum outage probability, at most 0.3.

    Returns:
        The linear large-scale SINR `G`, clipped to the range from exp(-30) to exp(60).
    """
    from scipy.optimize import brentq  # Slow to import, and few commands need it.

    def compute_margin_se(log_sinr: float) -> float:
        se = np.logaddexp(0, log_sinr + _LOG_FADING) / math.log(2)

        def compute_score_error(tilt: float) -> float:
            """Return the normal quantile of the tail at this saddle point minus `outage`'s."""
            cumulant, mean, std = _compute_tilted_moments(se, tilt)
            root = -math.sqrt(2 * block_count * (tilt * mean - cumulant))
            score = root + math.log(tilt * std * math.sqrt(block_count) / root) / root
            return score - ndtri(outage)

        tilt = -0.1 / (_compute_tilted_moments(se, 0.0)[2] * math.sqrt(block_count))
        while compute_score_error(2 * tilt) > 0:
            tilt *= 2
        return _compute_tilted_moments(se, brentq(compute_score_error, tilt, 2 * tilt))[1] - mean_se

    is_unreachable = compute_margin_se(_MAX_LOG_SINR) < 0
    if is_unreachable or compute_margin_se(_MIN_LOG_SINR) > 0:
        return math.exp(_MAX_LOG_SINR if is_unreachable else _MIN_LOG_SINR)
    return math.exp(brentq(compute_margin_se, _MIN_LOG_SINR, _MAX_LOG_SINR))


def _compute_tilted_moments(se: np.ndarray, tilt: float) -> tuple[float, float, float]:
    """Return one block's cumulant generating function at `tilt`, and its tilted mean and std."""
    log_weight = _LOG_WEIGHT + tilt * se
    cumulant = logsumexp(log_weight)
    weight = np.exp(log_weight - cumulant)
    mean = (weight * se).sum()
    return cumulant, mean, math.sqrt((weight * (se - mean) ** 2).sum())
