// Eigenpairs of small general matrices: balancing, a Hessenberg form, the QR iteration with one
// complex shift, and back substitution. A team of MOST lanes has each matrix in shared memory.
// A matrix whose pairs are not plainly right is flagged, and its results mean nothing.
#include "scalar.cuh"

typedef Complex<Real> Number;
constexpr int STRIDE = MOST + 1, SWEEPS = 30;

__device__ inline Number square_root(Number z) {
  const Real large = sqrt((modulus(z) + fabs(z.re)) / 2), small = large ? z.im / large / 2 : 0;
  return z.re >= 0 ? Number(large, small) : Number(fabs(small), copysign(large, z.im));
}

struct Team {
  Number (*h)[STRIDE], (*z)[STRIDE];  // A = Z H Z^-1
  int n, lane;
  unsigned mask;

  __device__ void meet() const { __syncwarp(mask); }

  // Scale rows and columns by powers of two, until each row is about as large as its column.
  __device__ void balance() const {
    for (bool changed = true; changed;) {
      changed = false;
      for (int i = 0; i < n; ++i) {
        Real column = 0, row = 0;
        for (int j = 0; j < n; ++j) column += magnitude(h[j][i]), row += magnitude(h[i][j]);
        if (!(column > SMALLEST_NORMAL && row > SMALLEST_NORMAL)) continue;
        const int exponent = (exponent_of(row) - exponent_of(column)) / 4;
        if (!exponent || abs(exponent_of(z[i][i].re) + exponent) > 48) continue;
        const Real factor = power_of_two<Real>(exponent);
        meet();
        if (lane == i) z[i][i] = z[i][i] * factor;
        if (lane != i && lane < n)
          h[lane][i] = h[lane][i] * factor, h[i][lane] = h[i][lane] * (1 / factor);
        meet();
        changed = true;
      }
    }
  }

  // Rotate rows i and i + 1 so that (x, y) would become (r, 0), and their columns likewise.
  // With a `column`, that is where the two came from.
  __device__ void rotate(int i, Number x, Number y, int column) const {
    const Real length = hypot(modulus(x), modulus(y));
    const bool idle = !(length > SMALLEST_NORMAL);
    const Number c = idle ? Number(1) : x * (1 / length), s = idle ? Number(0) : y * (1 / length);
    meet();
    if (lane < n) {
      const Number upper = h[i][lane], lower = h[i + 1][lane];
      h[i][lane] = conjugated(c) * upper + conjugated(s) * lower;
      h[i + 1][lane] = lane == column ? Number(0) : c * lower - s * upper;
    }
    meet();
    for (int which = 0; which < 2 && lane < n; ++which) {
      Number* const pair = (which ? z : h)[lane] + i;
      const Number left = pair[0], right = pair[1];
      pair[0] = left * c + right * s, pair[1] = right * conjugated(c) - left * conjugated(s);
    }
    meet();
  }

  // The eigenvalue of the last 2 x 2 block that is nearer to its last entry.
  __device__ Number wilkinson_shift(int last) const {
    const Number half = (h[last - 1][last - 1] - h[last][last]) * Real(0.5);
    const Number product = h[last - 1][last] * h[last][last - 1];
    const Number root = square_root(half * half + product);
    const Number far = (conjugated(half) * root).re < 0 ? half - root : half + root;
    return magnitude(far) > SMALLEST_NORMAL ? h[last][last] - product * reciprocal(far)
                                            : h[last][last];
  }

  // Make H triangular, and return whether that converged.
  __device__ bool triangularize() const {
    for (int j = 0; j < n - 2; ++j)
      for (int i = n - 2; i > j; --i)
        if (magnitude(h[i + 1][j])) rotate(i, h[i][j], h[i + 1][j], j);
    for (int last = n - 1, sweeps = 0; last > 0;) {
      int first = last;
      while (first &&
             magnitude(h[first][first - 1]) >
                 EPSILON / 2 * (magnitude(h[first][first]) + magnitude(h[first - 1][first - 1])))
        --first;
      meet();
      if (first && lane == 0) h[first][first - 1] = Number(0);
      meet();
      if (first == last) {
        --last, sweeps = 0;
        continue;
      }
      if (++sweeps > SWEEPS) return false;
      // Every tenth shift is an odd one, which breaks the cycle of a permutation matrix.
      const Number shift = sweeps % 10
                               ? wilkinson_shift(last)
                               : h[last][last] + Number(0.75, 0.5) * magnitude(h[last][last - 1]);
      rotate(first, h[first][first] - shift, h[first + 1][first], -1);
      for (int i = first + 1; i < last; ++i) rotate(i, h[i][i - 1], h[i + 1][i - 1], i - 1);
    }
    return true;
  }

  // Write this lane's eigenvector, of length 1 and with a real largest entry. The eigenvector of H
  // takes the place of the zeros in this lane's row.
  __device__ void find_vector(Number* v) const {
    const Number value = h[lane][lane];
    const Real least = fmax(EPSILON * magnitude(value), sqrt(SMALLEST_NORMAL));
    Number *const x = h[lane], largest(0);
    for (int i = lane - 1; i >= 0; --i) {
      Number sum = h[i][lane];
      for (int j = i + 1; j < lane; ++j) sum = multiply_add(h[i][j], x[j], sum);
      const Number gap = value - h[i][i];
      x[i] = sum * reciprocal(magnitude(gap) < least ? Number(least) : gap);
    }
    for (int i = 0; i < n; ++i) {
      Number sum = z[i][lane];
      for (int j = 0; j < lane; ++j) sum = multiply_add(z[i][j], x[j], sum);
      if (modulus(v[i] = sum) > modulus(largest)) largest = sum;
    }
    Real squares = 0;
    for (int i = 0; i < n; ++i) squares += squared_modulus(v[i] = v[i] * reciprocal(largest));
    for (int i = 0; i < n; ++i) v[i] = v[i] * rsqrt(squares);
  }

  // Return which eigenvalue is nearest to the conjugate of number j.
  __device__ int partner_of(int j) const {
    int best = j;
    const auto distance = [&](int i) { return magnitude(h[i][i] - conjugated(h[j][j])); };
    for (int i = 0; i < n; ++i) best = distance(i) < distance(best) ? i : best;
    return best;
  }
};

// Matrices are column-major. Blocks have one warp.
extern "C" __global__ void __launch_bounds__(32)
    small_eig(const Scalar* __restrict__ a, Index count, Index order, Number* values,
              Number* vectors, unsigned char* doubtful) {
  __shared__ Number storage[32 / MOST][2][MOST][STRIDE];
  const int n = order, lane = threadIdx.x % MOST, number = threadIdx.x / MOST;
  const Index matrix = Index(blockIdx.x) * (32 / MOST) + number;
  if (matrix >= count) return;
  a += matrix * n * n, values += matrix * n, vectors += matrix * n * n;
  const unsigned mask = WHOLE_WARP >> (32 - MOST) << (number * MOST);
  const Team team{storage[number][0], storage[number][1], n, lane, mask};
  for (int j = 0; j < n && lane < n; ++j)
    team.h[lane][j] = Number(a[j * n + lane]), team.z[lane][j] = Number(Real(j == lane));
  team.meet();
  team.balance();
  bool right = team.triangularize();
  if (lane >= n) return;

  Real norm = 0;
  for (int i = 0; i < n * n; ++i) norm += squared_modulus(a[i]);
  norm = sqrt(norm);
  Number value = team.h[lane][lane];
  int place = lane, partner = lane;
  if (!IS_COMPLEX) {
    // A real matrix has real pairs, and conjugate ones side by side with the upper first. Among
    // close eigenvalues, complex arithmetic leaves it unclear which is which.
    bool all_real = true, crowded = false;
    partner = team.partner_of(lane), place = 0;
    for (int j = 0; j < n; ++j) {
      all_real &= team.h[j][j].im == 0;
      crowded |= j != lane && magnitude(team.h[j][j] - value) <= sqrt(EPSILON) * norm;
      place += min(j, team.partner_of(j)) < min(lane, partner);
    }
    right &= (all_real || !crowded) && team.partner_of(partner) == lane;
    if (partner != lane && value.im <= team.h[partner][partner].im) {
      if (!right || value.im == team.h[partner][partner].im) doubtful[matrix] = 1;
      return;
    }
  }
  if (right) {
    Number* const v = vectors + place * n;
    team.find_vector(v);
    if (!IS_COMPLEX && partner == lane) {
      Real squares = 0;
      for (int i = 0; i < n; ++i) squares += v[i].re * v[i].re;
      for (int i = 0; i < n; ++i) v[i] = Number(v[i].re * rsqrt(squares));
      value.im = 0;
    }
    values[place] = value;
    if (partner != lane && place + 1 < n) {
      values[place + 1] = conjugated(value);
      for (int i = 0; i < n; ++i) v[n + i] = conjugated(v[i]);
    }
    Real squares = 0;
    for (int i = 0; i < n; ++i) {
      Number residual = -(value * v[i]);
      for (int j = 0; j < n; ++j) residual = multiply_add(Number(a[j * n + i]), v[j], residual);
      squares += squared_modulus(residual);
    }
    right = sqrt(squares) <= (n + 12) * EPSILON * norm;
  }
  if (!right) doubtful[matrix] = 1;
}
