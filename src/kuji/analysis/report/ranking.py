"""Each arm's posterior probability of being best, and its expected loss, by quadrature."""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaincinv, ndtr, ndtri

from kuji.analysis.numerics import divide_or_zero
from kuji.arrays import Floats

_QUANTILE_LEVELS = ndtr(np.linspace(-6, 6, 400))
_MAX_GRID_POINTS = 4_000


class Ranking(NamedTuple):
    probability_best: Floats
    expected_loss: Floats  # for each outcome, of choosing this arm instead of the best


def rank_normal_posteriors(means: Floats, standard_deviations: Floats, *, minimize: bool = False) -> Ranking:
    means, standard_deviations = (-means if minimize else means)[:, None], standard_deviations[:, None]
    grid = _build_grid(means + standard_deviations * ndtri(_QUANTILE_LEVELS))
    return _integrate_ranking(grid, ndtr((grid - means) / standard_deviations))


def rank_beta_posteriors(alphas: Floats, betas: Floats, *, minimize: bool = False) -> Ranking:
    if minimize:
        alphas, betas = betas, alphas
    alphas, betas = alphas[:, None], betas[:, None]
    grid = _build_grid(np.asarray(betaincinv(alphas, betas, _QUANTILE_LEVELS)))
    return _integrate_ranking(grid, np.asarray(betainc(alphas, betas, grid)))


def _build_grid(quantiles: Floats) -> Floats:
    points = np.unique(quantiles)
    return points.take(np.linspace(0, len(points) - 1, min(len(points), _MAX_GRID_POINTS)).astype(np.intp))


def _integrate_ranking(grid: Floats, cdfs: Floats) -> Ranking:
    """`cdfs` has each arm's cumulative distribution function at the points of `grid`."""
    midpoint_cdfs = (cdfs[:, 1:] + cdfs[:, :-1]) / 2
    rivals_cdfs = divide_or_zero(midpoint_cdfs.prod(axis=0), midpoint_cdfs)
    probabilities = (np.diff(cdfs) * rivals_cdfs).sum(axis=1)
    expected_loss = np.asarray(np.trapezoid(cdfs - cdfs.prod(axis=0), grid))
    return Ranking(probabilities / probabilities.sum(), expected_loss)
