// The workspace of fused/blocked.py, for matrices of up to 256 rows with a block for each.

// Each matrix is followed, in the same rows, by its right-hand sides, and then by any probes.
struct Work {
  Scalar* base;
  Index m, n, width, pitch;

  __device__ Scalar& operator()(int i, int j) const {
    return base[(blockIdx.x * m + i) * pitch + j];
  }
};
