// A band matrix seen as block tridiagonal: blocks are 1 x 1 for three diagonals, and 2 x 2 for
// more.
#include "systems.cuh"

constexpr int SIDE = REACH == 1 ? 1 : 2;

template <int COLUMNS>
struct Tile {
  Scalar at[SIDE][COLUMNS];

  __device__ static Tile diagonal(Real value) {
    Tile out;
    UNROLLED(i, SIDE)
      UNROLLED(j, COLUMNS) out.at[i][j] = Scalar(i == j ? value : 0);
    return out;
  }
  __device__ Tile operator+(const Tile& other) const {
    Tile out;
    UNROLLED(i, SIDE)
      UNROLLED(j, COLUMNS) out.at[i][j] = at[i][j] + other.at[i][j];
    return out;
  }
};
typedef Tile<SIDE> Block;
typedef Tile<1> Vector;

// z - a x
template <int COLUMNS>
__device__ Tile<COLUMNS> minus(Tile<COLUMNS> z, const Block& a, const Tile<COLUMNS>& x) {
  UNROLLED(i, SIDE)
    UNROLLED(j, COLUMNS)
      UNROLLED(k, SIDE) z.at[i][j] = multiply_add(-a.at[i][k], x.at[k][j], z.at[i][j]);
  return z;
}

// -a x
__device__ inline Block minus(const Block& a, const Block& x) {
  Block z;
  UNROLLED(i, SIDE)
    UNROLLED(j, SIDE) {
      z.at[i][j] = -a.at[i][0] * x.at[0][j];
      if (SIDE > 1) z.at[i][j] = multiply_add(-a.at[i][SIDE - 1], x.at[SIDE - 1][j], z.at[i][j]);
    }
  return z;
}

// A diagonal block, eliminated without pivoting.
struct Divisor {
  static constexpr int END = SIDE - 1;
  Scalar pivot[SIDE], inverse[SIDE], lower, upper;

  __device__ explicit Divisor(const Block& d) {
    inverse[0] = quick_reciprocal(pivot[0] = d.at[0][0]);
    if (SIDE == 1) return;
    lower = d.at[END][0];
    upper = d.at[0][END] * inverse[0];
    inverse[END] = quick_reciprocal(pivot[END] = multiply_add(-lower, upper, d.at[END][END]));
  }

  template <int COLUMNS>
  __device__ Tile<COLUMNS> divide(Tile<COLUMNS> x) const {
    UNROLLED(j, COLUMNS) {
      Scalar &top = x.at[0][j], &bottom = x.at[END][j];
      top = top * inverse[0];
      if (SIDE == 1) continue;
      bottom = multiply_add(-lower, top, bottom) * inverse[END];
      top = multiply_add(-upper, bottom, top);
    }
    return x;
  }

  // Whether a pivot has shrunk so far from the `original` block's that it may be rounding error.
  __device__ bool is_doubtful(const Block& original, Real floor) const {
    bool doubtful = false;
    UNROLLED(i, SIDE) doubtful |= !(magnitude(pivot[i]) > floor * magnitude(original.at[i][i]));
    return doubtful;
  }
};

// x + left * (the unknown before) + right * (the unknown after) = value
struct Link {
  Block left, right;
  Vector value;

  __device__ Vector solve(const Vector& before, const Vector& after) const {
    return minus(minus(value, left, before), right, after);
  }
};

// a x[i-1] + d x[i] + c x[i+1] = b
struct Row {
  Block a, d, c;
  Vector b;

  __device__ Link normalized(const Divisor& by) const {
    return {by.divide(a), by.divide(c), by.divide(b)};
  }
  __device__ Link normalized() const { return normalized(Divisor(d)); }

  // With both neighbours removed, each given in terms of its outer neighbour and this unknown.
  __device__ Row without(const Link& before, const Link& after) const {
    return {minus(a, before.left), minus(minus(d, a, before.right), c, after.left),
            minus(c, after.right), minus(minus(b, a, before.value), c, after.value)};
  }

  // Block `side` (-1, 0 or 1) holds, at (i, j), an entry of diagonal SIDE * side + j - i.
  __device__ Block& block(int side) { return side < 0 ? a : side > 0 ? c : d; }
};
