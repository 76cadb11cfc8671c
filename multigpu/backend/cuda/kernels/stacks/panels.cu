// LU, Cholesky and substitution in the workspace, a panel of WIDTH at a time. STEP says which of
// them is compiled. fused/blocked.py calls cuBLAS for the products between the panels.
#include "stacks/factoring.cuh"
#include "stacks/workspace.cuh"

typedef Scalar Square[WIDTH][WIDTH + PER_PACKET];

// This solves with a triangle for the panel's rows of one column. Rows that are missing are zero.
template <bool LOWER, bool UNIT>
__device__ void finish_column(const Work& work, int start, int rows, int column,
                              Scalar (&x)[1][WIDTH], const Square& triangle, bool solves = true) {
  if (solves) substitute<LOWER, UNIT>(x, [&](int i, int j) { return triangle[i][j]; });
  UNROLLED(i, WIDTH)
    if (i < rows) work(start + i, column) = x[0][i];
  asm volatile("" ::: "memory");  // This keeps the compiler from holding the triangle in registers.
}

#if STEP == 0
// This factors the panel at `start`, with a thread for each row. It then swaps the rows in the
// columns from `swapped_from` on, and solves for the panel's rows of U, with a thread for each
// column. `origins` and `products` carry the permutation and the determinant to the next panel.
extern "C" __global__ void __launch_bounds__(256, 2)
    lu_panel(const Batch batch, const Work work, Index from, Index swapped_from, int* origins,
             Determinant* products) {
  __shared__ alignas(16) Scalar candidates[2][8][WIDTH];
  __shared__ alignas(16) Square triangle;
  __shared__ unsigned long long keys[2][8];
  __shared__ int sources[WIDTH], targets[WIDTH];
  const Team team(batch);
  const int start = from, me = threadIdx.x, steps = min(min(work.m, work.n) - start, Index(WIDTH));
  const bool exists = start + me < work.m;
  typedef Packet<Scalar, PER_PACKET> Entries;

  // The rows of the workspace are padded to whole packets.
  Scalar row[WIDTH];
  UNROLLED(p, WIDTH / PER_PACKET) {
    Entries entries = {};
    if (exists && p * PER_PACKET < steps)
      entries = *reinterpret_cast<Entries*>(&work(start + me, start + p * PER_PACKET));
    UNROLLED(j, PER_PACKET) row[p * PER_PACKET + j] = entries.at[j];
  }
  int* order = origins + blockIdx.x * work.m + start;
  const int origin = start && exists ? order[me] : me;
  int place = exists ? me : -1;
  bool sound = true, odd = false;

  UNROLLED(k, WIDTH)
    if (k < steps) {
      const unsigned long long key = place >= k ? exact_key<8>(row[k], place) : 0;
      const unsigned high = team.largest(unsigned(key >> 32));
      const unsigned low = team.largest(high == key >> 32 ? unsigned(key) : 0u);
      unsigned long long best = (unsigned long long)high << 32 | low;
      if (key == best && (place >= k || !best)) {
        keys[k % 2][team.warp] = best;
        if (place >= k)
          UNROLLED(j, WIDTH)
            if (j >= k / PER_PACKET * PER_PACKET) candidates[k % 2][team.warp][j] = row[j];
      }
      __syncthreads();
      int holder = 0;
      best = keys[k % 2][0];
#pragma unroll 1
      for (int warp = 1; warp < blockDim.x / 32; ++warp)
        if (keys[k % 2][warp] > best) best = keys[k % 2][holder = warp];
      const Scalar* u = candidates[k % 2][holder];
      const int winner = 255 - int(best & 255);
      place = place == winner ? k : place == k ? winner : place;
      sound &= is_moderate(magnitude(u[k])) && (place <= k || magnitude(row[k]) <= magnitude(u[k]));
      odd ^= winner != k;
      if (place > k) {
        row[k] = row[k] * reciprocal(u[k]);
        UNROLLED(j, WIDTH)
          if (j > k) row[j] = multiply_add(-row[k], u[j], row[j]);
      }
    }

  if (!sound) batch.doubt(blockIdx.x);
  if (exists) {
    order[place] = origin;
    UNROLLED(p, WIDTH / PER_PACKET) {
      Entries entries;
      UNROLLED(j, PER_PACKET) entries.at[j] = row[p * PER_PACKET + j];
      if ((p + 1) * PER_PACKET <= steps)
        *reinterpret_cast<Entries*>(&work(start + place, start + p * PER_PACKET)) = entries;
      else
        UNROLLED(j, PER_PACKET)
          if (p * PER_PACKET + j < steps)
            work(start + place, start + p * PER_PACKET + j) = entries.at[j];
    }
  }
  if (exists && place < steps) {
    sources[place] = me;
    UNROLLED(j, WIDTH) triangle[place][j] = row[j];
  }
  if (me < WIDTH) targets[me] = me < steps ? place : 0;
  __syncthreads();

  if (me == blockDim.x - 1) {
    Determinant product = start ? products[blockIdx.x] : Determinant{1, 0};
#pragma unroll 1
    for (int k = 0; k < steps; ++k) product.multiply(triangle[k][k], odd && k == 0);
    products[blockIdx.x] = product;
  }
  for (int c = swapped_from + me; c < work.width - steps; c += blockDim.x) {
    const int column = c < start ? c : c + steps;
    Scalar x[1][WIDTH];
    UNROLLED(i, WIDTH) x[0][i] = i < steps ? work(start + sources[i], column) : Scalar(0);
    // The panel's own rows that were not chosen go where the chosen ones came from.
#pragma unroll 1
    for (int top = 0; top < steps; top += 8) {
      Scalar displaced[8];
      UNROLLED(i, 8)
        if (targets[top + i] >= steps) displaced[i] = work(start + top + i, column);
      UNROLLED(i, 8)
        if (targets[top + i] >= steps) work(start + targets[top + i], column) = displaced[i];
    }
    finish_column<true, true>(work, start, steps, column, x, triangle, c >= start);
  }
}
#elif STEP == 1
// For A = U^H U, this gives the rows of U from `start` on, once the earlier rows' products have
// been taken from them. The first warp factors the diagonal block, with a lane for each column.
extern "C" __global__ void __launch_bounds__(128, 4)
    cholesky_panel(const Batch batch, const Work work, Index from) {
  __shared__ alignas(16) Square triangle;
  const Team team(batch);
  const int start = from, me = threadIdx.x, steps = min(work.n - start, Index(WIDTH));
  if (team.warp == 0) {
    Rows<WIDTH, WIDTH> columns;
    UNROLLED(i, WIDTH)
      columns.at[0][i] = me < steps && i <= me ? work(start + i, start + me) : Scalar(i == me);
    if (!factor_definite<false>(team, columns)) batch.doubt(blockIdx.x);
    UNROLLED(i, WIDTH) {
      if (me < steps && i < steps)
        work(start + i, start + me) = i <= me ? columns.at[0][i] : Scalar(0);
      if (me < WIDTH) triangle[me][i] = conjugated(columns.at[0][i]);
    }
    if (me < WIDTH) triangle[me][me] = Scalar(quick_reciprocal(real_part(triangle[me][me])));
  }
  __syncthreads();
  for (int column = start + steps + me; column < work.width; column += blockDim.x) {
    Scalar x[1][WIDTH];
    UNROLLED(i, WIDTH) x[0][i] = i < steps ? work(start + i, column) : Scalar(0);
    finish_column<true, false>(work, start, steps, column, x, triangle);
  }
}
#else
// This solves with U's diagonal block at `start`, once the later rows' products have been taken
// from the right-hand sides.
extern "C" __global__ void __launch_bounds__(128, 4)
    substitute_panel(const Batch batch, const Work work, Index from) {
  __shared__ alignas(16) Square triangle;
  const int start = from, steps = min(work.n - start, Index(WIDTH));
#pragma unroll 8
  for (int e = threadIdx.x; e < WIDTH * WIDTH; e += blockDim.x) {
    const int i = e / WIDTH, j = e % WIDTH;
    triangle[i][j] = i <= j && j < steps ? work(start + i, start + j) : Scalar(i == j);
  }
  __syncthreads();
  if (const int i = threadIdx.x; i < WIDTH) {
    if (!is_moderate(magnitude(triangle[i][i]))) batch.doubt(blockIdx.x);
    triangle[i][i] = quick_reciprocal(triangle[i][i]);
  }
  __syncthreads();
  for (int column = work.n + threadIdx.x; column < work.width; column += blockDim.x) {
    Scalar x[1][WIDTH];
    UNROLLED(i, WIDTH) x[0][i] = i < steps ? work(start + i, column) : Scalar(0);
    finish_column<false, false>(work, start, steps, column, x, triangle);
  }
}
#endif
