import numpy as np
import pytest

from kuji.engine.algebra import factorise_cholesky, invert_cholesky, subtract_scaled_gram


@pytest.mark.parametrize("size", [1, 3, 4, 5, 8, 13])
@pytest.mark.parametrize("row_count", [0, 20])
def test_factors_and_inverses_agree_with_lapack(size, row_count):
    rng = np.random.default_rng(size)
    x, scales = rng.normal(size=(row_count, size)), rng.normal(size=size)
    matrix = x.T @ x + np.diag(rng.uniform(1, 2, size))
    factor = matrix + np.triu(rng.normal(size=(size, size)), 1)  # the upper triangle is never read
    factorise_cholesky(factor)
    np.testing.assert_allclose(np.tril(factor), np.linalg.cholesky(matrix), atol=1e-12)
    invert_cholesky(factor)
    np.testing.assert_allclose(factor @ factor.T, np.linalg.inv(matrix), atol=1e-12)
    difference = np.zeros((size, size))
    subtract_scaled_gram(difference, factor, scales)
    np.testing.assert_allclose(
        difference, -np.tril(np.linalg.inv(matrix) * np.outer(scales, scales)), atol=1e-12
    )
