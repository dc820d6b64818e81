"""Random numbers from one word of state: Wang Yi's wyrand, with exact samplers."""

import numpy as np

from kuji.arrays import Floats, hash_uint64
from kuji.engine.jit import compiled, math, multiply_and_xor_halves, noinline
from kuji.engine.state import State, stored_as

_INCREMENT = np.uint64(0xA0761D6478BD642F)
_XOR_MASK = np.uint64(0xE7037ED1A0B428DB)
_TAIL_START = 3.6541528853610088  # of the 256-layer ziggurat (Marsaglia and Tsang, 2000)


def _compute_ziggurat_edges() -> Floats:
    density = math.exp(-(_TAIL_START**2) / 2)
    area = _TAIL_START * density + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    edges = [area / density, _TAIL_START]
    while len(edges) < 256:
        edges.append(math.sqrt(-2 * math.log(area / edges[-1] + math.exp(-(edges[-1] ** 2) / 2))))
    return np.array([*edges, 0.0])


_EDGES = _compute_ziggurat_edges()
_HEIGHTS = np.exp(-(_EDGES**2) / 2)
_WIDTHS = _EDGES / 2.0**39

compiled(hash_uint64)


class Random(State):
    counter: int = stored_as("random_counter")

    def set_seed(self, seed: int, stream: int) -> None:
        seed_hash = hash_uint64(np.uint64(seed) + _INCREMENT)
        self.counter = int(np.int64(hash_uint64(seed_hash + np.uint64(stream) * _INCREMENT)))

    def sample_bits(self) -> int:
        """Return 64 random bits, as a signed integer."""
        counter = np.uint64(np.int64(self.counter)) + _INCREMENT
        self.counter = int(np.int64(counter))
        return multiply_and_xor_halves(counter, counter ^ _XOR_MASK)

    def sample_uniform(self) -> float:
        """Return a number in [0, 1)."""
        return (self.sample_bits() & (2**53 - 1)) / 2.0**53

    def sample_integer(self, limit: int) -> int:
        """Return an integer in [0, limit)."""
        return int(self.sample_uniform() * limit)

    def sample_categorical(self, cumulative_weights: Floats) -> int:
        """Return an index with probability proportional to its weight, by branchless binary search."""
        first, count = 0, len(cumulative_weights)
        point = self.sample_uniform() * cumulative_weights[count - 1]
        while count > 1:
            half = count >> 1
            first += half * (cumulative_weights[first + half - 1] <= point)
            count -= half
        return first

    def sample_normal(self) -> float:
        return self._convert_to_normal(self.sample_bits())

    def sample_gamma(self, shape: float) -> float:
        """Return a gamma variate with unit scale and any positive `shape`."""
        factor = 1.0
        if shape < 1:
            factor = (1 - self.sample_uniform()) ** (1 / shape)
            shape += 1
        return factor * self.sample_prepared_gamma(shape - 1 / 3, 1 / math.sqrt(9 * shape - 3))

    def sample_prepared_gamma(self, d: float, c: float) -> float:
        """Marsaglia and Tsang's method for shape >= 1, given d = shape - 1/3 and c = 1 / sqrt(9d).

        A proposal is accepted with probability exp(3d (ln(1 + y) - y + y²/2 - y³/3)), which is at least
        1 - 3d y⁴ / (4 min(1, 1 + y)). Sixteen bits that the normal draw does not use nearly always pass
        that squeeze test.
        """
        bits = self.sample_bits()
        layer = bits & 255
        point = (bits >> 24) * _WIDTHS[layer]
        y = c * point
        passes_squeeze = ((bits >> 8) & 0xFFFF) * min(1.0, 1 + y) > (0.75 * 2**16 * d) * (y * y) * (y * y)
        if abs(point) >= _EDGES[layer + 1] or not passes_squeeze:
            y = self._sample_gamma_by_rejection(bits, d, c)
        return float(d * (1 + y) * ((1 + y) * (1 + y)))

    @noinline
    def _sample_gamma_by_rejection(self, bits: int, d: float, c: float) -> float:
        while True:
            y = c * self._convert_to_normal(bits)
            threshold = 1 - (((bits >> 8) & 0xFFFF) + self.sample_uniform()) / 2**16
            if (1 - threshold) * min(1.0, 1 + y) > 0.75 * d * y**4 or (
                y > -1 and math.log(threshold) < 3 * d * (math.log1p(y) - y + y**2 / 2 - y**3 / 3)
            ):
                return y
            bits = self.sample_bits()

    def _convert_to_normal(self, bits: int) -> float:
        """The ziggurat method. The low 8 bits select a layer, and the high 40 a point in it."""
        layer = bits & 255
        point: float = (bits >> 24) * _WIDTHS[layer]
        return point if abs(point) < _EDGES[layer + 1] else self._sample_normal_by_rejection(layer, point)

    @noinline
    def _sample_normal_by_rejection(self, layer: int, point: float) -> float:
        while abs(point) >= _EDGES[layer + 1]:
            if layer == 0:
                while True:
                    excess = -math.log(1 - self.sample_uniform()) / _TAIL_START
                    if -2 * math.log(1 - self.sample_uniform()) > excess**2:
                        return math.copysign(_TAIL_START + excess, point)
            height = _HEIGHTS[layer] + self.sample_uniform() * (_HEIGHTS[layer + 1] - _HEIGHTS[layer])
            if height < math.exp(-(point**2) / 2):
                break
            bits = self.sample_bits()
            layer = bits & 255
            point = (bits >> 24) * _WIDTHS[layer]
        return point
