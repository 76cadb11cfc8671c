// Cyclic reduction, in shared memory, of the interface equations that a block's threads hold.
//
// Each level keeps every second equation. Its work goes to the block's first threads, so that
// whole warps fall idle rather than most lanes of every warp.

struct Ring {
  static constexpr int FIELDS = sizeof(Row) / sizeof(Scalar), SLOTS = 2 * THREADS;
  Scalar* memory;  // FIELDS arrays of SLOTS: level 0, then level 1, and so on
  int along_bits, across_bits;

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
    const int mask = ((1 << (along_bits - level)) - 1) << across_bits;
    return (i & ~mask) | ((i + distance * (1 << across_bits)) & mask);
  }

  // The slot of the first of the two equations that become entry i of the next level.
  __device__ int pair(int level, int i) const {
    return level_start(level) + i + (i >> across_bits << across_bits);
  }

  __device__ static void barrier(int threads) { threads <= 32 ? __syncwarp() : __syncthreads(); }

  // From a Row in each slot of level 0, leaves its unknown there. Begins and ends with a barrier.
  __device__ void solve() const {
    const int me = threadIdx.x, second = 1 << across_bits;
    __syncthreads();
    for (int level = 0; level < along_bits; ++level) {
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
    if (me < THREADS >> along_bits) {
      Row row = get<Row>(level_start(along_bits) + me);
      row.d = row.d + row.a + row.c;  // it is both of its own neighbours
      row.b = Divisor(row.d).divide(row.b);
      put(level_start(along_bits) + me, row);
    }
    barrier(THREADS >> along_bits);
    for (int level = along_bits - 1; level >= 0; --level) {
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
    const int me = threadIdx.x, across = me & ((1 << across_bits) - 1);
    const int level = min(__ffs((me >> across_bits) + 1) - 1, along_bits);
    return get<Row>(level_start(level) + (me >> (across_bits + level) << across_bits) + across).d;
  }
};
