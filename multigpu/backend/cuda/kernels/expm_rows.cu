// Exponentials of N x N matrices, N <= 4, that are too large for one thread's registers: a thread
// for each row. The right-hand factor of a product is shared through shared memory.
#include "expm.cuh"

constexpr int LANES = 4;

struct Rows {
  static constexpr int COUNT = N, ROWS = 1;
  using Work = Real;
  struct Part {
    Scalar at[COUNT];
  };
  struct Shared {
    Scalar y[LANES][N], padding;  // an odd size puts the teams of a warp on different banks
  };

  Shared& shared;
  const int row;
  const unsigned lanes;  // teams square different numbers of times, so each waits for itself only

  __device__ static constexpr int row_of(int) { return 0; }
  // Compared directly, the row would become an index, and the parts would leave the registers.
  __device__ bool on_diagonal(int e) const { return 0x8421 >> 4 * row >> e & 1; }
  __device__ bool is_inside(int, int) const { return row < N; }
  __device__ Scalar mirror(int e) const { return shared.y[e][row]; }
  __device__ bool any(bool flag) const { return __ballot_sync(lanes, flag) & lanes; }
  __device__ bool any_in_row(bool flag) const { return flag; }
  template <class Combine>
  __device__ Real reduce(Real value, Combine combine) const {
    value = combine(value, __shfl_xor_sync(lanes, value, 1));
    return combine(value, __shfl_xor_sync(lanes, value, 2));
  }
  __device__ void publish(const Part& y) const {
    __syncwarp(lanes);
    UNROLLED(e, COUNT) shared.y[row][e] = y.at[e];
    __syncwarp(lanes);
  }
  __device__ Part times(const Part& x) const {
    Part z;
    UNROLLED(e, COUNT) z.at[e] = x.at[0] * shared.y[0][e];
    UNROLLED(k, N - 1)
      UNROLLED(e, COUNT) z.at[e] = multiply_add(x.at[k + 1], shared.y[k + 1][e], z.at[e]);
    return z;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    expm(const Scalar* __restrict__ a, Scalar* __restrict__ out, Index count, Index /* n */,
         unsigned char* flags) {
  __shared__ Rows::Shared shared[THREADS / LANES];
  const int mine = threadIdx.x / LANES;
  const Index matrix = Index(blockIdx.x) * (THREADS / LANES) + mine;
  if (matrix >= count) return;

  Rows team = {shared[mine], int(threadIdx.x % LANES), 0xfu << mine * LANES % 32};
  const Index row = (matrix * N + team.row) * N;
  Rows::Part part;
  UNROLLED(e, N) part.at[e] = team.row < N ? a[row + e] : Scalar(0);
  bool unstable = false;
  part = exponential(team, part, N, unstable);
  if (unstable && team.row == 0) flags[matrix] = flags[count] = 1;
  if (team.row < N)
    UNROLLED(e, N) out[row + e] = part.at[e];
}
