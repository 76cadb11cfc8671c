// Copying, adding, measuring and mixing matrices, each in one coalesced pass.
#include "scalar.cuh"

constexpr int TILE = 32, TILES_PER_BLOCK = 4, WARPS = 8, PER_WARP = TILE / WARPS;

// Blocks are (TILE, WARPS) threads, and cover TILES_PER_BLOCK * TILE rows of TILE columns. Each
// warp visits PER_WARP of those columns.
struct Source {
  const Scalar* __restrict__ a;
  Index row_stride, column_stride, rows, columns;
  Index low, high;  // only entries with low <= i - j <= high are read

  __device__ unsigned down() const {
    return (rows + TILE * TILES_PER_BLOCK - 1) / (TILE * TILES_PER_BLOCK);
  }
  __device__ Index left() const { return Index(blockIdx.x / down()) * TILE; }
  __device__ Index column(int k) const { return left() + threadIdx.y + k * WARPS; }
  __device__ bool reads(Index i, Index j) const { return low <= i - j && i - j <= high; }

  // visit(k, i, j, value) for the block's entries, with zero for those that are not read.
  template <class Visit>
  __device__ void each(Visit visit) const {
    __shared__ Scalar tile[TILE][TILE + 1];
    const bool row_major = llabs(column_stride) < llabs(row_stride);
    for (int t = 0; t < TILES_PER_BLOCK; ++t) {
      const Index top = (Index(blockIdx.x % down()) * TILES_PER_BLOCK + t) * TILE;
      UNROLLED(k, PER_WARP) {
        const int slow = threadIdx.y + k * WARPS;
        const int r = row_major ? slow : threadIdx.x, c = row_major ? threadIdx.x : slow;
        const Index i = top + r, j = left() + c;
        const bool wanted = i < rows && j < columns && reads(i, j);
        tile[c][r] = wanted ? a[i * row_stride + j * column_stride] : Scalar(0);
      }
      __syncthreads();
      UNROLLED(k, PER_WARP) {
        const Index i = top + threadIdx.x, j = column(k);
        if (i < rows && j < columns) visit(k, i, j, tile[threadIdx.y + k * WARPS][threadIdx.x]);
      }
      __syncthreads();
    }
  }

  __device__ void add_up(const double (&parts)[PER_WARP], double* sums) const {
    UNROLLED(k, PER_WARP) {
      const double total = across_warp(parts[k], Sum());
      if (threadIdx.x == 0 && total != 0) atomicAdd(sums + column(k), total);
    }
  }
};

// Adds the 1-norm of each column to `sums`, unless that is null.
extern "C" __global__ void __launch_bounds__(TILE* WARPS)
    copy_band(const Source source, Scalar* __restrict__ out, Index leading, double* sums) {
  double sum[PER_WARP] = {};
  source.each([&](int k, Index i, Index j, Scalar value) {
    out[i + j * leading] = value;
    if (sums) sum[k] += modulus(value);
  });
  if (sums) source.add_up(sum, sums);
}

// Column j is multiplied by scales[j], or by `scale` if that is null.
extern "C" __global__ void __launch_bounds__(TILE* WARPS)
    add_band(const Source source, Scalar* __restrict__ out, Index leading, double scale,
             const double* scales, Index conjugate) {
  source.each([&](int, Index i, Index j, Scalar value) {
    if (!source.reads(i, j)) return;
    const ScalarOver<double> wide(conjugate ? conjugated(value) : value);
    out[i + j * leading] = out[i + j * leading] + Scalar(wide * (scales ? scales[j] : scale));
  });
}

// Into three rows that start as zeros: each column's sum of moduli, sum of squares, and largest.
extern "C" __global__ void __launch_bounds__(TILE* WARPS)
    column_sizes(const Source source, double* out) {
  double sum[PER_WARP] = {}, squares[PER_WARP] = {}, largest[PER_WARP] = {};
  source.each([&](int k, Index, Index, Scalar value) {
    const double size = modulus(ScalarOver<double>(value));
    sum[k] += size, squares[k] += size * size;
    largest[k] = fmax(largest[k], isnan(size) ? 1 / double(0) : size);
  });
  source.add_up(sum, out);
  source.add_up(squares, out + source.columns);
  UNROLLED(k, PER_WARP) {
    const double most = across_warp(largest[k], Maximum());
    // Positive numbers are in the order of their bits.
    Index* const bits = reinterpret_cast<Index*>(out + 2 * source.columns);
    if (threadIdx.x == 0 && most > 0)
      atomicMax(bits + source.column(k), __double_as_longlong(most));
  }
}

// Of a column-major matrix. The upper row of each pair has a thread for every 8 columns.
extern "C" __global__ void rotate_rows(Scalar* a, Index leading, Index rows, Index columns,
                                       const Index* partners, const double* cosines,
                                       const double* sines) {
  const unsigned down = (rows + blockDim.x - 1) / blockDim.x;
  const Index i = Index(blockIdx.x % down) * blockDim.x + threadIdx.x, left = blockIdx.x / down * 8;
  if (i >= rows || partners[i] <= i) return;
  const Real cosine = cosines[i], sine = sines[i];
  for (Index j = left; j < min(left + 8, columns); ++j) {
    Scalar &upper = a[i + j * leading], &lower = a[partners[i] + j * leading];
    const Scalar x = upper, y = lower;
    upper = x * cosine + y * sine, lower = y * cosine - x * sine;
  }
}

// Moves the listed rows of a column-major matrix to or from a row-major one, a tile to each block.
// Neighbouring threads take neighbouring rows of the first, and neighbouring columns of the second.
template <bool TAKE>
__device__ void move_rows(Scalar* matrix, Index leading, const Index* __restrict__ rows,
                          Scalar* dense, Index count, Index columns) {
  __shared__ Scalar tile[TILE][TILE + 1];
  const unsigned down = (count + TILE - 1) / TILE;
  const Index top = Index(blockIdx.x % down) * TILE, left = Index(blockIdx.x / down) * TILE;
  const Index row = top + threadIdx.x < count ? rows[top + threadIdx.x] : -1;
  const auto pass = [&](bool of_matrix, bool load) {
    UNROLLED(k, PER_WARP) {
      const int slow = threadIdx.y + k * WARPS;
      const int r = of_matrix ? threadIdx.x : slow, c = of_matrix ? slow : threadIdx.x;
      if (top + r >= count || left + c >= columns) continue;
      Scalar& entry =
          of_matrix ? matrix[row + (left + c) * leading] : dense[(top + r) * columns + left + c];
      if (load)
        tile[c][r] = entry;
      else
        entry = tile[c][r];
    }
  };
  pass(TAKE, true);
  __syncthreads();
  pass(!TAKE, false);
}

extern "C" __global__ void __launch_bounds__(TILE* WARPS)
    take_rows(Scalar* matrix, Index leading, const Index* rows, Scalar* dense, Index count,
              Index columns) {
  move_rows<true>(matrix, leading, rows, dense, count, columns);
}

extern "C" __global__ void __launch_bounds__(TILE* WARPS)
    put_rows(Scalar* matrix, Index leading, const Index* rows, Scalar* dense, Index count,
             Index columns) {
  move_rows<false>(matrix, leading, rows, dense, count, columns);
}
