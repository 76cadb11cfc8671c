// A stack of band matrices of order n, in LAPACK's storage or as three diagonals of blocks.
#include "growth.cuh"

struct Bands {
  Operand parts[3];  // These are ab alone, or the blocks below, on and above the diagonal.
  Index n, lower, upper;
  Index order;  // This is the blocks', or zero for LAPACK's storage.
};

struct Band {
  const Bands& all;
  const Scalar* parts[3];

  __device__ Band(const Bands& all, Index matrix) : all(all) {
    UNROLLED(k, 3) parts[k] = all.parts[k].base + all.parts[k].offset(matrix);
  }

  // This is entry (i, j) of the block in block row t that is `side` - 1 from the diagonal.
  __device__ Scalar of_block(int side, Index t, int i, int j) const {
    const Operand& part = all.parts[side];
    const Scalar* base = side == 0 ? parts[0] : side == 1 ? parts[1] : parts[2];
    return base[(t - !side) * part.block + i * part.row + j * part.column];
  }

  __device__ Scalar of_band(Index i, Index j) const {
    if (i - j > all.lower || j - i > all.upper) return Scalar(0);
    return parts[0][(all.upper + i - j) * all.parts[0].row + j * all.parts[0].column];
  }

  __device__ Scalar operator()(Index i, Index j) const {
    if (j < 0 || j >= all.n) return Scalar(0);
    if (!all.order) return of_band(i, j);
    const Index t = i / all.order, side = j / all.order - t + 1;
    return side < 0 || side > 2 ? Scalar(0) : of_block(side, t, i % all.order, j % all.order);
  }
};
