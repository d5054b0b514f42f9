"""A CuPy kernel that no GPU can launch as it is written, rescued with one line. Needs a GPU."""

import cupy
import numpy

import fallbackguard

# Each of 1024 threads keeps 96 values alive, and a block has registers for only 64 each.
smooth = cupy.RawKernel(
    r"""
extern "C" __global__ void smooth(float *rows, int rounds) {
  float *row = rows + 96 * threadIdx.x, live[96];
  #pragma unroll
  for (int i = 0; i < 96; i++) live[i] = row[i];
  for (int round = 0; round < rounds; round++) {
    #pragma unroll
    for (int i = 0; i < 96; i++) live[i] = 0.5f * (live[i] + live[(i + 1) % 96]);
  }
  #pragma unroll
  for (int i = 0; i < 96; i++) row[i] = live[i];
}""",
    "smooth",
)
rows = cupy.arange(1024 * 96, dtype=cupy.float32).reshape(1024, 96)

with fallbackguard.enabled() as scope:
    smooth((1,), (len(rows),), (rows, numpy.int32(3)))

print(rows[0, :4])
print(scope.report())
