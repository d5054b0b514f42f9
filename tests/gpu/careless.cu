// Extensions that share torch's CUDA runtime, and mishandle a refused launch in the usual ways.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

__global__ void careless_fill(float *data) { data[threadIdx.x] = 1.f; }

extern "C" void fill_unchecked(float *data, int size) { careless_fill<<<1, size>>>(data); }

extern "C" void fill_and_print(float *data, int size) {
  careless_fill<<<1, size>>>(data);
  cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) printf("error in careless_fill: %s\n", cudaGetErrorString(error));
}

// The rest needs no rig: no GPU has the registers for 1024 threads of these kernels.
__constant__ float decay;

template <bool kShares>
__global__ void greedy_mix(float *rows, int rounds) {
  extern __shared__ float staged[];
  float *row = rows + 96 * (blockIdx.x * blockDim.x + threadIdx.x), live[96];
#pragma unroll
  for (int i = 0; i < 96; i++) live[i] = row[i];
  for (int round = 0; round < rounds; round++) {
#pragma unroll
    for (int i = 0; i < 96; i++) live[i] = (kShares ? decay : 0.5f) * (live[i] + live[(i + 1) % 96]);
  }
  staged[threadIdx.x] = live[0];
  __syncwarp();
  live[1] += staged[threadIdx.x ^ 1];
#pragma unroll
  for (int i = 0; i < 96; i++) row[i] = live[i];
}

constexpr int kSharedBytes = 60000;  // More than a kernel gets without asking.

template <bool kShares>
static cudaError_t mix(float *rows, int threads, cudaStream_t stream) {
  cudaFuncSetAttribute(greedy_mix<kShares>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  greedy_mix<kShares><<<2048 / threads, threads, kSharedBytes, stream>>>(rows, 3);
  return cudaGetLastError();
}

extern "C" void mix_and_print(float *rows, int threads, cudaStream_t stream) {
  if (mix<false>(rows, threads, stream)) printf("error in greedy_mix\n");
}

extern "C" void mix_or_exit(float *rows, int threads, cudaStream_t stream) {
  if (mix<false>(rows, threads, stream)) exit(3);
}

extern "C" void mix_with_a_constant(float *rows, int threads, cudaStream_t stream) {
  const float half = 0.5f;
  cudaMemcpyToSymbol(decay, &half, sizeof half);
  if (mix<true>(rows, threads, stream)) exit(3);
}
