// A team of LANES neighbouring lanes takes each matrix, and a block has WARPS warps, which never
// wait for each other. Matrices pass through tiles in shared memory, so that a warp reads and
// writes whole lines of global memory whichever lane wants an entry.
#include "stacks/stack.cuh"

constexpr int TEAMS = 32 / LANES;

struct Team {
  const Batch& batch;
  int lane, warp, number, member;
  Index first, matrix;  // The first is the warp's. Spare teams repeat the stack's last matrix.

  __device__ explicit Team(const Batch& batch) : batch(batch) {
    lane = threadIdx.x % 32, warp = threadIdx.x / 32, number = lane / LANES, member = lane % LANES;
    first = (Index(blockIdx.x) * WARPS + warp) * TEAMS;
    matrix = min(first + number, batch.count - 1);
  }

  __device__ bool is_idle() const { return first >= batch.count; }
  __device__ bool owns() const { return first + number < batch.count; }
  __device__ void doubt_unless(bool sound) const {
    if (!sound) batch.doubt(matrix);
  }

  template <class T>
  __device__ T from(T x, int other) const {
    return LANES == 1 ? x : __shfl_sync(WHOLE_WARP, x, other, LANES);
  }
  template <class R>
  __device__ Complex<R> from(Complex<R> z, int other) const {
    return {from(z.re, other), from(z.im, other)};
  }

  // Bit i says whether the condition holds for member i.
  __device__ unsigned ballot(bool condition) const {
    if (LANES == 1) return condition;
    return __ballot_sync(WHOLE_WARP, condition) >> (lane - member) & WHOLE_WARP >> (32 - LANES);
  }

  template <class T>
  __device__ T sum(T x) const {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) x = x + from(x, member ^ distance);
    return x;
  }
  template <class T>
  __device__ T largest(T x) const {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) x = max(x, from(x, member ^ distance));
    return x;
  }
#if __CUDA_ARCH__ >= 800 && LANES == 32
  __device__ unsigned largest(unsigned x) const { return __reduce_max_sync(WHOLE_WARP, x); }
#endif
};

constexpr int PER_PACKET = 16 / sizeof(Scalar);

// So many entries of a row move together.
__device__ constexpr int widest(int columns) {
  int width = PER_PACKET;
  while (columns % width) width /= 2;
  return width;
}

// Rows and tiles are padded so that any eight neighbouring lanes, each reading a packet of a row
// of its own, meet different banks.
__device__ constexpr int packets_in_row(int columns) {
  return (columns + PER_PACKET - 1) / PER_PACKET | (LANES > 1);
}
__device__ constexpr int packets_in_tile(int rows, int columns) {
  const int packets = rows * packets_in_row(columns);
  if (LANES == 1 || LANES >= 8) return packets | 1;
  return packets + ((LANES * packets_in_row(columns) - packets) & 7);
}

template <int ROWS, int COLUMNS>
struct alignas(16) Tile {
  static constexpr int PITCH = packets_in_row(COLUMNS) * PER_PACKET;
  Scalar at[packets_in_tile(ROWS, COLUMNS) * PER_PACKET];

  __device__ Scalar& operator()(int i, int j) { return at[i * PITCH + j]; }
};

// The warp fills the tiles of all its teams.
template <int ROWS, int COLUMNS>
__device__ void load(const Team& team, const Operand& from, Tile<ROWS, COLUMNS>* tiles) {
  constexpr int SIZE = ROWS * COLUMNS, STEP = widest(COLUMNS), TOTAL = TEAMS * SIZE;
  const Index own = from.offset(team.matrix), start = TEAMS == 1 ? own : from_lane(own, 0);
  if (from.packed && __all_sync(WHOLE_WARP, own == start + team.number * from.inner)) {
    typedef Packet<Scalar, STEP> Entries;
    constexpr int TURNS = (TOTAL / STEP + 31) / 32;
    const auto entry = [&](int turn) {
      const unsigned e = (32 * turn + team.lane) * STEP;
      return 32 * (turn + 1) * STEP <= TOTAL ? e : min(e, unsigned(TOTAL - STEP));
    };
    Entries held[TURNS];
    UNROLLED(turn, TURNS) {
      const unsigned e = entry(turn);
      held[turn] =
          *reinterpret_cast<const Entries*>(from.base + start + e / SIZE * from.inner + e % SIZE);
    }
    UNROLLED(turn, TURNS) {
      const unsigned e = entry(turn);
      *reinterpret_cast<Entries*>(&tiles[e / SIZE](e % SIZE / COLUMNS, e % COLUMNS)) = held[turn];
    }
  } else {
    const bool by_columns = abs(from.row) < abs(from.column);
#pragma unroll 4
    for (int turn = 0; turn < (TOTAL + 31) / 32; ++turn) {
      const unsigned e = min(32 * turn + team.lane, TOTAL - 1), within = e % SIZE;
      const int i = by_columns ? within % ROWS : within / COLUMNS;
      const int j = by_columns ? within / ROWS : within % COLUMNS;
      const Index offset = TEAMS == 1 ? own : from_lane(own, e / SIZE * LANES);
      tiles[e / SIZE](i, j) = from.base[offset + i * from.row + j * from.column];
    }
  }
  __syncwarp();
}

// The warp writes entry(team's number, i, j) for all its teams, to a C-contiguous stack.
template <int ROWS, int COLUMNS, class Entry>
__device__ void store(const Team& team, Scalar* out, Entry entry) {
  constexpr int SIZE = ROWS * COLUMNS, STEP = widest(COLUMNS);
  const unsigned total = min(team.batch.count - team.first, Index(TEAMS)) * SIZE;
  __syncwarp();
#pragma unroll 8
  for (int turn = 0; turn < (TEAMS * SIZE / STEP + 31) / 32; ++turn) {
    const unsigned e = (32 * turn + team.lane) * STEP;
    if (e >= total) break;
    Packet<Scalar, STEP> packet;
    UNROLLED(k, STEP) packet.at[k] = entry(e / SIZE, e % SIZE / COLUMNS, e % COLUMNS + k);
    *reinterpret_cast<Packet<Scalar, STEP>*>(out + team.first * SIZE + e) = packet;
  }
}

// Member i % LANES holds row i, in slot i / LANES.
template <int ROWS, int COLUMNS>
struct Rows {
  static constexpr int SLOTS = (ROWS + LANES - 1) / LANES;
  Scalar at[SLOTS][COLUMNS];

  __device__ static int index(const Team& team, int slot) { return slot * LANES + team.member; }
  __device__ static bool exists(const Team& team, int slot) {
    return (slot + 1) * LANES <= ROWS || index(team, slot) < ROWS;
  }

  // A slot without a row repeats the last one.
  __device__ void read(const Team& team, Tile<ROWS, COLUMNS>& tile) {
    UNROLLED(r, SLOTS) {
      const int i = exists(team, r) ? index(team, r) : ROWS - 1;
      UNROLLED(j, COLUMNS) at[r][j] = tile(i, j);
    }
    __syncwarp();
  }

  template <class Place>
  __device__ void write(const Team& team, Tile<ROWS, COLUMNS>& tile, Place place) const {
    UNROLLED(r, SLOTS)
      if (exists(team, r))
        UNROLLED(j, COLUMNS) tile(place(r), j) = at[r][j];
    __syncwarp();
  }
};
