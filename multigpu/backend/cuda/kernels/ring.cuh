// Cyclic reduction, in shared memory, of the interface equations that a block's threads hold.
//
// Each level keeps every second equation. Its work goes to the block's first threads, so that
// whole warps fall idle rather than most lanes of every warp. From level TOP, where each
// system lies within a warp, the equations stay in registers, and need no barrier.

template <int COLUMNS>
__device__ Tile<COLUMNS> from_lane(Tile<COLUMNS> x, int lane) {
  UNROLLED(i, SIDE)
    UNROLLED(j, COLUMNS) x.at[i][j] = from_lane(x.at[i][j], lane);
  return x;
}
__device__ inline Link from_lane(const Link& link, int lane) {
  return {from_lane(link.left, lane), from_lane(link.right, lane), from_lane(link.value, lane)};
}

struct Ring {
  static constexpr int FIELDS = sizeof(Row) / sizeof(Scalar), SLOTS = 2 * THREADS;
  Scalar* memory;  // FIELDS arrays of SLOTS: level 0, then level 1, and so on

  template <class T>
  __device__ T get(int slot) const {
    T value;
    UNROLLED(k, sizeof(T) / sizeof(Scalar))
      reinterpret_cast<Scalar*>(&value)[k] = field<T>(k, slot);
    return value;
  }
  template <class T>
  __device__ void put(int slot, const T& value) const {
    UNROLLED(k, sizeof(T) / sizeof(Scalar))
      field<T>(k, slot) = reinterpret_cast<const Scalar*>(&value)[k];
  }
  // Values end at the last field, so an unknown replaces its row's b and leaves its d.
  template <class T>
  __device__ Scalar& field(int k, int slot) const {
    return memory[(FIELDS - sizeof(T) / sizeof(Scalar) + k) * SLOTS + slot];
  }

  __device__ static int level_start(int level) { return SLOTS - (SLOTS >> level); }

  // The entry of a level that is `distance` further round the same system than entry i.
  __device__ int round(int level, int i, int distance) const {
    const int mask = ((1 << (ALONG_BITS - level)) - 1) << ACROSS_BITS;
    return (i & ~mask) | ((i + distance * (1 << ACROSS_BITS)) & mask);
  }

  // The slot of the first of the two equations that become entry i of the next level.
  __device__ int pair(int level, int i) const {
    return level_start(level) + i + (i >> ACROSS_BITS << ACROSS_BITS);
  }

  __device__ static void barrier(int threads) { threads <= 32 ? __syncwarp() : __syncthreads(); }

  // This thread's equation of level TOP, with its unknown in place of b.
  __device__ Row solve_in_warp(Row row) const {
    const int me = threadIdx.x, steps = ALONG_BITS - TOP;
    const int removed = min(__ffs((me >> ACROSS_BITS) + 1) - 1, steps);  // at this step
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const Link link = row.normalized();
      const Link before = from_lane(link, round(TOP, me, -(1 << step)));
      const Link after = from_lane(link, round(TOP, me, 1 << step));
      if (step < removed) row = row.without(before, after);
    }
    if (removed == steps) row.d = row.d + row.a + row.c;  // it is both of its own neighbours
    const Link link = row.normalized();
    row.b = link.value;
#pragma unroll
    for (int step = steps - 1; step >= 0; --step) {
      const Vector before = from_lane(row.b, round(TOP, me, -(1 << step)));
      const Vector after = from_lane(row.b, round(TOP, me, 1 << step));
      if (step == removed) row.b = link.solve(before, after);
    }
    return row;
  }

  // From a Row in each slot of level 0, leaves its unknown there. Begins and ends with a barrier.
  __device__ void solve() const {
    const int me = threadIdx.x, second = 1 << ACROSS_BITS;
    __syncthreads();
#pragma unroll
    for (int level = 0; level < TOP; ++level) {
      const int kept = THREADS >> (level + 1);
      if (me < kept) {
        const int first = pair(level, me);
        const Link before = get<Row>(first).normalized();
        const Link after = get<Row>(pair(level, round(level + 1, me, 1))).normalized();
        put(level_start(level + 1) + me, get<Row>(first + second).without(before, after));
        put(first + second, before);
      }
      barrier(kept);
    }
    if (me < THREADS >> TOP)
      put(level_start(TOP) + me, solve_in_warp(get<Row>(level_start(TOP) + me)));
    barrier(THREADS >> TOP);
#pragma unroll
    for (int level = TOP - 1; level >= 0; --level) {
      if (me < THREADS >> (level + 1)) {
        const int first = pair(level, me), above = level_start(level + 1);
        const Vector own = get<Vector>(above + me);
        const Vector before = get<Vector>(above + round(level + 1, me, -1));
        put(first, get<Link>(first + second).solve(before, own));
        put(first + second, own);
      }
      barrier(THREADS >> level);
    }
  }

  // After `solve`: the diagonal block of this thread's equation, when it was divided by.
  __device__ Block pivot() const {
    const int me = threadIdx.x, across = me & ((1 << ACROSS_BITS) - 1);
    const int level = min(__ffs((me >> ACROSS_BITS) + 1) - 1, TOP);
    return get<Row>(level_start(level) + (me >> (ACROSS_BITS + level) << ACROSS_BITS) + across).d;
  }
};
