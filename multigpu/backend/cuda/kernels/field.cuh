// Arithmetic modulo a prime between 2^28 and 2^29, on column-major matrices of residues.
#include "scalar.cuh"

typedef unsigned Word;
typedef unsigned long long Wide;

// TILE products of residues, and one residue more, add up within 64 bits.
constexpr int TILE = 32, THREADS = 256;

struct Field {
  Word prime;
  Wide reciprocal;
  __device__ explicit Field(Word p) : prime(p), reciprocal(~Wide(0) / p) {}

  // Barrett's reduction: the estimated quotient is at most 1 too small.
  __device__ Word reduce(Wide x) const {
    const Word rest = Word(x) - Word(__umul64hi(x, reciprocal)) * prime;
    return rest >= prime ? rest - prime : rest;
  }
  __device__ Word times(Word x, Word y) const { return reduce(Wide(x) * y); }
  __device__ Word minus(Word x) const { return x ? prime - x : 0; }

  // By Fermat's little theorem.
  __device__ Word inverse(Word x) const {
    Word power = 1;
    for (Word exponent = prime - 2; exponent; exponent >>= 1) {
      if (exponent & 1) power = times(power, x);
      x = times(x, x);
    }
    return power;
  }
};

// How many of `count` rows or columns the tile that starts at `first` has.
__device__ inline int extent(Index first, Index count) {
  return int(min(count - first, Index(TILE)));
}

// out += left right, by a whole block, where right(t, c) is depth x width. Thread i takes rows i,
// i + THREADS, ... All of `right` is read before any of `out` is written, so they may overlap.
template <class Right>
__device__ inline void multiply_add(const Field& field, const Word* left, Right right, Word* out,
                                    Index rows, int depth, int width) {
  __shared__ Word tile[TILE][TILE + 4];
  __syncthreads();
  for (int k = threadIdx.x; k < TILE * TILE; k += THREADS) {
    const int t = k % TILE, c = k / TILE;
    tile[t][c] = t < depth && c < width ? right(t, c) : 0;
  }
  __syncthreads();
  for (Index i = threadIdx.x; i < rows; i += THREADS) {
    Wide sum[TILE];
    UNROLLED(c, TILE) sum[c] = c < width ? out[c * rows + i] : 0;
#pragma unroll 4
    for (int t = 0; t < depth; ++t) {
      const Word x = left[t * rows + i];
      UNROLLED(c, TILE) sum[c] += Wide(x) * tile[t][c];
    }
    UNROLLED(c, TILE)
      if (c < width) out[c * rows + i] = field.reduce(sum[c]);
  }
}
