// The products of tridiagonal matrices and vectors. Each thread takes ROWS rows, and `lanes`
// threads in turn take neighbouring ones. With no `lanes`, they take neighbouring systems.
#include "systems.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    multiply(const __grid_constant__ Systems systems, Index lanes, Index per_system) {
  const Index me = Index(blockIdx.x) * THREADS + threadIdx.x, n = systems.n;
  if (me >= systems.count * per_system) return;
  const Index divisor = lanes ? per_system : systems.count, quotient = me / divisor,
              rest = me - quotient * divisor;
  const System system(systems, lanes ? quotient : rest);
  const Index member = rest & (lanes - 1),
              first = lanes ? (rest - member) * ROWS + member : quotient * ROWS;
  Scalar sums[ROWS];
  UNROLLED(r, ROWS) {
    const Index i = min(first + r * max(lanes, Index(1)), n - 1);
    sums[r] = system.at(1, i) * system.at(RIGHT_SIDE, i);
    if (i > 0 || systems.periodic)
      sums[r] = multiply_add(system.at(0, i), system.at(RIGHT_SIDE, (i > 0 ? i : n) - 1), sums[r]);
    if (i < n - 1 || systems.periodic)
      sums[r] =
          multiply_add(system.at(2, i), system.at(RIGHT_SIDE, i < n - 1 ? i + 1 : 0), sums[r]);
  }
  UNROLLED(r, ROWS)
    if (const Index i = first + r * max(lanes, Index(1)); i < n) system.at(SOLUTION, i) = sums[r];
}
