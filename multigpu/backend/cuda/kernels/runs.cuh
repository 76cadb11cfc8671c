// Moving a thread's run of neighbouring rows between an operand and registers. ACCESS says how:
#define STRIDED 0  // entry by entry, whatever the layout
#define PACKETS 1  // in wide loads: runs are full, contiguous and aligned
#define STAGED 2   // coalesced, and dealt out through shared memory: a warp's runs lie end to end
#define ABREAST 3  // entry by entry, and runs are full
constexpr bool FULL = ACCESS == PACKETS || ACCESS == ABREAST;

template <int COUNT>
struct Run {
  static constexpr int STAGE = ACCESS == STAGED ? 34 * COUNT : 0;  // entries that a warp needs
  typedef Scalar Values[COUNT];

  Index start;     // the row in slot 0, were there one
  int first, end;  // the slots that hold rows
  int shift;       // from the warp's first entry to slot 0
  int total;       // of the warp's entries
  Index turns;     // from an operand's first entry to this lane's first turn
  Scalar* stage;

  // `flat` is the system's number, and `stages` has room for every warp of the block.
  __device__ Run(const Systems& systems, Index flat, Index start, int first, Scalar* stages)
      : start(start), first(FULL ? 0 : first) {
    end = FULL ? COUNT : max(min(systems.n - start, Index(COUNT)), Index(0));
    if (ACCESS != STAGED) return;
    const int mine = int(flat - from_lane(flat, 0)) * int(systems.n) + int(start);
    shift = mine - from_lane(mine + first, 0);
    total = from_lane(shift + min(int(systems.n - start), COUNT), 31);
    turns = flat * systems.n + start - shift + turn(0);
    stage = stages + threadIdx.x / 32 * STAGE;
  }

  __device__ bool holds(int slot) const { return first <= slot && slot < end; }

  // Starts the loads of the slots that `wanted` allows. `deal` must follow.
  template <class Wanted>
  __device__ void fetch(const System& system, int operand, Values& values, Wanted wanted) const {
    const Scalar* from = system.base[operand] + start;
    if (ACCESS == PACKETS) {
      const auto packet = *reinterpret_cast<const Packet<Scalar, COUNT>*>(from);
      UNROLLED(k, COUNT) values[k] = packet.at[k];
    } else if (ACCESS == STAGED) {
      from = system.all.base[operand] + turns;
      UNROLLED(k, COUNT) values[k] = turn(k) < total ? from[32 * k] : Scalar(0);
    } else {
      from = &system.at(operand, start);
      UNROLLED(k, COUNT) {
        values[k] = holds(k) && wanted(k) ? *from : Scalar(0);
        from += system.all.step[operand];
      }
    }
  }

  // Leaves each slot with its row's entry, or zero.
  template <class Wanted>
  __device__ void deal(Values& values, Wanted wanted) const {
    if (ACCESS == STAGED) {
      __syncwarp();
      UNROLLED(k, COUNT) in_turn(k) = values[k];
      __syncwarp();
      UNROLLED(k, COUNT) values[k] = holds(k) && wanted(k) ? staged(shift + k) : Scalar(0);
    } else if (ACCESS == PACKETS) {
      UNROLLED(k, COUNT)
        if (!wanted(k)) values[k] = Scalar(0);
    }
  }

  // Every thread of the warp must call this, whether or not it is the `owner` of its run.
  __device__ void store(const System& system, const Values& values, bool owner) const {
    Scalar* to = system.base[SOLUTION] + start;
    if (ACCESS == PACKETS) {
      Packet<Scalar, COUNT> packet;
      UNROLLED(k, COUNT) packet.at[k] = values[k];
      if (owner) *reinterpret_cast<Packet<Scalar, COUNT>*>(to) = packet;
    } else if (ACCESS == STAGED) {
      __syncwarp();
      UNROLLED(k, COUNT)
        if (owner && holds(k)) staged(shift + k) = values[k];
      __syncwarp();
      if (!from_lane(int(owner), 0)) return;
      to = system.all.base[SOLUTION] + turns;
      UNROLLED(k, COUNT)
        if (turn(k) < total) to[32 * k] = in_turn(k);
    } else {
      to = &system.at(SOLUTION, start);
      UNROLLED(k, COUNT) {
        if (owner && holds(k)) *to = values[k];
        to += system.all.step[SOLUTION];
      }
    }
  }

  __device__ static int turn(int k) { return 32 * k + threadIdx.x % 32; }
  // Lanes that are an even number of entries apart need padding to meet different banks.
  __device__ static int padded(int i) {
    return COUNT % 2 ? i : i + (i >> (sizeof(Scalar) == 4 ? 5 : 4));
  }
  __device__ Scalar& staged(int i) const { return stage[padded(i)]; }
  __device__ Scalar& in_turn(int k) const { return stage[padded(turn(0)) + padded(32 * k)]; }
};
