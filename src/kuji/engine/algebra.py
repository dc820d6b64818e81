"""Dense linear algebra in place. LAPACK would allocate, and its threads contend with the simulator's.

A square matrix may have more columns than rows. The extra columns are ignored.
"""

from kuji.arrays import Floats, Indices, Singles
from kuji.engine.jit import compiled, math, reduction

type Reals = Floats | Singles
_MIN_PIVOT = 1e-14  # relative to the diagonal entry; below it, a direction is rounding error


@compiled
def fill_vector(target: Reals, value: float) -> None:
    for i in range(len(target)):
        target[i] = value


@compiled
def copy_vector(target: Floats, source: Floats) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@compiled
def scale_vector(target: Floats, factor: float) -> None:
    for i in range(len(target)):
        target[i] *= factor


@compiled
def scale_blocks(matrices: Floats, size: int, factor: float) -> None:
    """Scale the first `size` rows and columns of each matrix."""
    for block in range(len(matrices)):
        for row in range(size):
            scale_vector(matrices[block, row, :size], factor)


@reduction
def sum_vector(values: Floats) -> float:
    result = 0.0
    for i in range(len(values)):
        result += values[i]
    return result


@reduction
def dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@reduction
def dot_four_rows(
    matrix: Floats, first: int, start: int, vector: Floats
) -> tuple[float, float, float, float]:
    """Return the dot products with four rows from `first`, read from column `start`. They share loads."""
    a, b = matrix[first, start:], matrix[first + 1, start:]
    c, d = matrix[first + 2, start:], matrix[first + 3, start:]
    p = q = r = s = 0.0
    for i in range(len(vector)):
        p += a[i] * vector[i]
        q += b[i] * vector[i]
        r += c[i] * vector[i]
        s += d[i] * vector[i]
    return p, q, r, s


@compiled
def multiply_matrix(matrix: Floats, vector: Floats, target: Floats) -> None:
    """Write the products of `vector` with the first rows of `matrix`."""
    end = len(target) // 4 * 4
    for row in range(0, end, 4):
        target[row], target[row + 1], target[row + 2], target[row + 3] = dot_four_rows(matrix, row, 0, vector)
    for row in range(end, len(target)):
        target[row] = dot(vector, matrix[row])


@compiled
def add_scaled(target: Reals, factor: float, source: Reals) -> None:
    for i in range(len(target)):
        target[i] += factor * source[i]


@compiled
def combine_rows(matrix: Reals, rows: Indices, factors: Reals, target: Reals) -> None:
    """Write the linear combination of `rows` with `factors`. Four rows a pass saves most of the stores."""
    first = len(rows) % 4
    if first:
        a, p = matrix[rows[0]], factors[0]
        for i in range(len(target)):
            target[i] = p * a[i]
    elif len(rows) == 0:
        fill_vector(target, 0.0)
    for position in range(1, first):
        add_scaled(target, factors[position], matrix[rows[position]])
    for position in range(first, len(rows), 4):
        a, b, c, d = (
            matrix[rows[position]],
            matrix[rows[position + 1]],
            matrix[rows[position + 2]],
            matrix[rows[position + 3]],
        )
        p, q, r, s = factors[position], factors[position + 1], factors[position + 2], factors[position + 3]
        for i in range(len(target)):
            part = p * a[i] + q * b[i] + r * c[i] + s * d[i]
            target[i] = target[i] + part if position else part


@compiled
def _is_diagonal(matrix: Floats) -> bool:
    """Test the lower triangle only. The matrix of an arm without outcomes is diagonal."""
    for i in range(len(matrix)):  # noqa: SIM110 - Numba has no generator expressions
        if dot(matrix[i, :i], matrix[i]) > 0:
            return False
    return True


@compiled
def factorise_cholesky(matrix: Floats) -> None:
    """Replace the lower triangle of a positive semidefinite matrix by its Cholesky factor L."""
    is_diagonal = _is_diagonal(matrix)
    for first in range(0, len(matrix), 4):
        blocked_columns = first if first + 4 <= len(matrix) and not is_diagonal else 0
        for j in range(blocked_columns):
            sums = dot_four_rows(matrix, first, 0, matrix[j, :j])
            for k in range(4):
                matrix[first + k, j] = (matrix[first + k, j] - sums[k]) / matrix[j, j]
        for i in range(first, min(first + 4, len(matrix))):
            row = matrix[i]
            for j in range(blocked_columns, 0 if is_diagonal else i):
                row[j] = (row[j] - dot(row[:j], matrix[j])) / matrix[j, j]
            row[i] = math.sqrt(max(row[i] - dot(row[:i], row), _MIN_PIVOT * abs(row[i]), 1e-300))


@compiled
def solve_cholesky(factor: Floats, vector: Floats) -> None:
    """Replace the vector b by the x with L L' x = b."""
    for i in range(len(vector)):
        vector[i] = (vector[i] - dot(vector[:i], factor[i])) / factor[i, i]
    for i in range(len(vector) - 1, -1, -1):
        vector[i] /= factor[i, i]
        add_scaled(vector[:i], -vector[i], factor[i])


@compiled
def invert_cholesky(factor: Floats) -> None:
    """Replace L by the transpose R of its inverse, so that R R' is the inverse of L L'."""
    is_diagonal = _is_diagonal(factor)
    for first in range(0, len(factor), 4):
        end = min(first + 4, len(factor))
        for i in range(first, end):
            row = factor[i]
            row[i] = 1 / row[i]
            fill_vector(row[i + 1 : len(factor)], 0.0)
            for j in range(i + 1, end):
                row[j] = -dot(row[i:j], factor[j, i:j]) / factor[j, j]
            fill_vector(row[:i], 0.0)
        for j in range(end, 0 if is_diagonal else len(factor)):
            sums = dot_four_rows(factor, first, first, factor[j, first:j])
            for k in range(4):
                factor[first + k, j] = -sums[k] / factor[j, j]


@compiled
def subtract_scaled_gram(target: Floats, factor: Floats, scales: Floats) -> None:
    """Subtract S R R' S from the lower triangle, for an upper triangular R and S = diag(scales)."""
    for i in range(len(factor)):
        blocked_columns, row = (i + 1) // 4 * 4, factor[i, i : len(factor)]
        for first in range(0, blocked_columns, 4):
            sums = dot_four_rows(factor, first, i, row)
            for k in range(4):
                target[i, first + k] -= scales[i] * scales[first + k] * sums[k]
        for j in range(blocked_columns, i + 1):
            target[i, j] -= scales[i] * scales[j] * dot(row, factor[j, i:])


@compiled
def select_median(values: Floats) -> float:
    """Return the lower median. It reorders `values`."""
    return select_rank(values, (len(values) - 1) // 2)


@compiled
def write_quantiles(values: Floats, quantiles: Floats) -> None:
    """Write evenly spaced order statistics, from the minimum to the maximum. It reorders `values`."""
    start = 0
    for index in range(len(quantiles)):
        rank = (len(values) - 1) * index // (len(quantiles) - 1)
        quantiles[index] = select_rank(values[start:], rank - start)
        start = rank


@compiled
def select_rank(values: Floats, rank: int) -> float:
    """Return the value at index `rank` in sorted order, and partition around it, by Wirth's algorithm."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, i, j = values[rank], low, high
        while i <= j:
            while values[i] < pivot:
                i += 1
            while values[j] > pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        if j < rank:
            low = i
        if rank < i:
            high = j
    return float(values[rank])
