// Integer linear systems, modulo many primes at once. The prime is every array's slowest axis.
#include "field.cuh"

__device__ inline Index thread_number() { return Index(blockIdx.x) * THREADS + threadIdx.x; }

// One thread for each prime and each of `count` integers of `length` limbs.
extern "C" __global__ void take_residues(const Word* __restrict__ limbs, Index count, Index length,
                                         const Word* __restrict__ primes, Index prime_count,
                                         Word* residues) {
  const Index i = thread_number();
  if (i >= count * prime_count) return;
  const Field field(primes[i / count]);
  const Word* integer = limbs + i % count * length;
  // The top limb has the sign, and 8 primes outweigh it.
  Word rest = field.reduce(Index(int(integer[length - 1])) + Index(8) * field.prime);
  for (Index l = length - 2; l >= 0; --l) rest = field.reduce(Wide(rest) << 32 | integer[l]);
  residues[i] = rest;
}

// Gauss-Jordan elimination of the panel of columns from `first`, by one block for each prime.
// No rows are swapped: `orders` gets each column's pivot row, and `taken` marks those rows.
// The panel is replaced by T, such that these steps add T times the pivot rows to the matrix.
// A determinant becomes 0 if a column has no pivot, and the other kernels then skip that prime.
extern "C" __global__ void __launch_bounds__(THREADS)
    eliminate_panel(Word* matrices, Index rows, Index columns, Index first, const Word* primes,
                    Word* determinants, int* orders, int* taken) {
  __shared__ int found;
  alignas(16) __shared__ Word pivot_row[TILE];  // or its wide loads would take in `found`
  Word determinant = determinants[blockIdx.x];
  if (!determinant) return;
  const Field field(primes[blockIdx.x]);
  const int width = extent(first, rows);
  Word* panel = matrices + (blockIdx.x * columns + first) * rows;
  orders += blockIdx.x * rows + first;
  taken += blockIdx.x * rows;

  int odd = 0;  // whether this thread's rows were passed over an odd number of times
  for (int t = 0; t < width; ++t) {
    if (threadIdx.x == 0) found = int(rows);
    __syncthreads();
    for (int i = threadIdx.x; i < rows; i += THREADS)
      if (!taken[i] && panel[t * rows + i]) {
        atomicMin(&found, i);
        break;
      }
    __syncthreads();
    const int pivot = found;
    if (pivot == rows) {
      determinant = 0;
      break;
    }
    if (threadIdx.x < width) pivot_row[threadIdx.x] = panel[threadIdx.x * rows + pivot];
    __syncthreads();

    determinant = field.times(determinant, pivot_row[t]);
    const Word inverse = field.inverse(pivot_row[t]);
    for (int i = threadIdx.x; i < rows; i += THREADS) {
      if (i == pivot) taken[i] = 1, orders[t] = i;
      odd ^= i < pivot && !taken[i];
      const Word factor =
          i == pivot ? inverse - 1 : field.times(field.minus(panel[t * rows + i]), inverse);
      Word row[TILE];
      UNROLLED(c, TILE) row[c] = c < width ? panel[c * rows + i] : 0;
      UNROLLED(c, TILE)
        if (c < width)
          panel[c * rows + i] =
              c == t ? factor : field.reduce(row[c] + Wide(factor) * pivot_row[c]);
    }
  }
  odd = __syncthreads_count(odd) % 2;
  if (threadIdx.x == 0) determinants[blockIdx.x] = odd ? field.minus(determinant) : determinant;
}

// One block for each prime and each of the `strips` tiles of columns to the right of the panel.
extern "C" __global__ void __launch_bounds__(THREADS)
    apply_panel(Word* matrices, Index rows, Index columns, Index first, const Word* primes,
                const Word* determinants, const int* orders, Index strips) {
  const Index which = blockIdx.x / strips;
  if (!determinants[which]) return;
  const int depth = extent(first, rows);
  const Index start = first + depth + blockIdx.x % strips * TILE;
  Word *matrix = matrices + which * columns * rows, *strip = matrix + start * rows;
  const int* order = orders + which * rows + first;
  const auto pivot_rows = [=](int t, int c) { return strip[c * rows + order[t]]; };
  multiply_add(Field(primes[which]), matrix + first * rows, pivot_rows, strip, rows, depth,
               extent(start, columns));
}

// From the eliminated [B | C], the columns of [-det(B) B^-1 C; det(B)]: `count` entries in all.
extern "C" __global__ void gather_solutions(const Word* __restrict__ matrices, Index rows,
                                            Index columns, const Word* primes,
                                            const Word* determinants, const int* orders,
                                            Index count, Word* vectors) {
  const Index i = thread_number();
  if (i >= count) return;
  const Index free = columns - rows, t = i % (rows + 1), vector = i / (rows + 1);
  const Index which = vector / free, column = which * columns + rows + vector % free;
  const Field field(primes[which]);
  Word value = determinants[which];
  if (value && t < rows)
    value = field.times(field.minus(value), matrices[column * rows + orders[which * rows + t]]);
  vectors[i] = value;
}

// The Chinese remainder theorem, by one thread for each of `count` integers. With M the product of
// the primes and c_i = residue_i weight_i modulo p_i, the integer nearest to 0 is
//   sum(c_i M / p_i) - round(sum(c_i / p_i)) M.
// Row l of `table` has limb l of each M / p_i, and then of -M. The c_i replace the residues.
extern "C" __global__ void combine_residues(Word* residues, Index count,
                                            const Word* __restrict__ primes,
                                            const Word* __restrict__ weights, Index prime_count,
                                            const Word* __restrict__ table, Index length,
                                            Word* limbs) {
  const Index entry = thread_number();
  if (entry >= count) return;
  Word* c = residues + entry;
  double quotient = 0.5;
  for (Index i = 0; i < prime_count; ++i) {
    c[i * count] = Field(primes[i]).times(c[i * count], weights[i]);
    quotient += double(c[i * count]) / primes[i];
  }
  Wide carry = 0;
  for (Index l = 0; l < length; ++l, table += prime_count + 1) {
    Wide low = carry + Wide(Word(quotient)) * table[prime_count], high = 0;
#pragma unroll 8
    for (Index i = 0; i < prime_count; ++i) {
      const Wide product = Wide(c[i * count]) * table[i];
      low += Word(product);
      high += product >> 32;
    }
    limbs[entry * length + l] = Word(low);
    carry = high + (low >> 32);
  }
}

// Raises `flag` unless B v[:rank] + v[rank] c = 0 for each of the `free` vectors v and its own
// column c of C, in [B | C]. One block for each prime and each of `strips` tiles of C, which it
// overwrites.
extern "C" __global__ void __launch_bounds__(THREADS)
    check_solutions(Word* matrices, Index rows, Index rank, Index free, const Word* primes,
                    const Word* vectors, Index strips, int* flag) {
  const Index which = blockIdx.x / strips, start = blockIdx.x % strips * TILE;
  const int width = extent(start, free);
  const Field field(primes[which]);
  Word *matrix = matrices + which * (rank + free) * rows, *strip = matrix + (rank + start) * rows;
  vectors += (which * free + start) * (rank + 1);

  for (int c = 0; c < width; ++c)
    for (Index i = threadIdx.x; i < rows; i += THREADS)
      strip[c * rows + i] = field.times(strip[c * rows + i], vectors[c * (rank + 1) + rank]);
  for (Index first = 0; first < rank; first += TILE) {
    const auto part = [=](int t, int c) { return vectors[c * (rank + 1) + first + t]; };
    multiply_add(field, matrix + first * rows, part, strip, rows, extent(first, rank), width);
  }
  Word any = 0;
  for (int c = 0; c < width; ++c)
    for (Index i = threadIdx.x; i < rows; i += THREADS) any |= strip[c * rows + i];
  if (any) atomicMax(flag, 1);
}
