import numpy as np
import pytest
from scipy import stats

from kuji.arrays import Floats
from kuji.engine.jit import bind
from kuji.engine.random import Random
from kuji.engine.state import State, array

DRAWS = 2_000_000
UNIFORM, NORMAL = -2.0, -1.0


class Sampler(State):
    rng: Random
    draws: Floats = array(DRAWS)

    def fill_samples(self, stream: int, shape: float):
        self.rng.set_seed(7, stream)
        for i in range(len(self.draws)):
            if shape > 0:
                self.draws[i] = self.rng.sample_gamma(shape)
            else:
                self.draws[i] = self.rng.sample_normal() if shape == NORMAL else self.rng.sample_uniform()


def draw_samples(shape, stream=0):
    sampler = Sampler(rng=Random())
    bind(sampler.fill_samples)(stream, shape)
    return sampler.draws


@pytest.mark.parametrize(
    ("shape", "distribution"),
    [(UNIFORM, stats.uniform), (NORMAL, stats.norm)]
    + [(shape, stats.gamma(shape)) for shape in (0.05, 0.5, 1.0, 1.5, 3.0, 40.0, 1e6)],
)
def test_sampler_matches_scipy_in_the_body_and_both_tails(shape, distribution):
    tail = [2e-5, 1e-4, 3e-4, 1e-3, 3e-3]
    quantiles = np.array([0, *tail, *np.linspace(0.01, 0.99, 99), *(1 - np.array(tail[::-1])), 1])
    observed, _ = np.histogram(draw_samples(shape), distribution.ppf(quantiles))
    assert stats.chisquare(observed, np.diff(quantiles) * DRAWS).pvalue > 1e-5


def test_streams_and_neighbouring_draws_are_uncorrelated():
    first, second = draw_samples(NORMAL, 0), draw_samples(NORMAL, 1)
    assert abs(np.mean(first * second)) < 5 / DRAWS**0.5
    assert abs(np.mean(first[1:] * first[:-1])) < 5 / DRAWS**0.5
