// Two extensions that share torch's CUDA runtime, and mishandle a refused launch in the usual ways.
#include <cuda_runtime.h>

#include <cstdio>

__global__ void careless_fill(float *data) { data[threadIdx.x] = 1.f; }

extern "C" void fill_unchecked(float *data, int size) { careless_fill<<<1, size>>>(data); }

extern "C" void fill_and_print(float *data, int size) {
  careless_fill<<<1, size>>>(data);
  cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) printf("error in careless_fill: %s\n", cudaGetErrorString(error));
}
