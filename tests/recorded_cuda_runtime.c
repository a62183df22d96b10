// Stands in for the CUDA runtime under the linker's --wrap, and prints each call that a launcher makes as JSON.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PRINT_ALL(values, count)                                                             \
  for (unsigned i = 0; i < (count); ++i) printf("%s%lld", i ? ", " : ", [", (long long)(values)[i]); \
  printf("]");

cudaError_t __wrap_cudaMalloc(void** memory, size_t bytes) { return posix_memalign(memory, 256, bytes); }
cudaError_t __wrap_cudaMemset(void* memory, int byte, size_t bytes) { return memset(memory, byte, bytes), 0; }
cudaError_t __wrap_cudaMemcpy(void* to, const void* from, size_t bytes, int kind) { return memcpy(to, from, bytes), 0; }
cudaError_t __wrap_cudaStreamCreate(cudaStream_t* stream) { return *stream = (cudaStream_t)7, 0; }
cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t stream) { return 0; }

cudaError_t __wrap_cudaFree(void* memory) { return memset(memory, 0xff, malloc_usable_size(memory)), 0; }
cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }

// The launches of a graph are printed once, as they are captured.
cudaError_t __wrap_cudaStreamBeginCapture() { return 0; }
cudaError_t __wrap_cudaStreamEndCapture() { return 0; }
cudaError_t __wrap_cudaGraphInstantiate() { return 0; }
cudaError_t __wrap_cudaGraphLaunch() { return 0; }
cudaError_t __wrap_cudaEventCreate() { return 0; }
cudaError_t __wrap_cudaEventRecord() { return 0; }
cudaError_t __wrap_cudaEventElapsedTime(float* milliseconds) { return *milliseconds = 0, 0; }

cudaError_t __wrap_cudaFuncSetAttribute(const void* kernel, int attribute, int value) {
  return printf("[\"shared\", %d]\n", value), attribute != cudaFuncAttributeMaxDynamicSharedMemorySize;
}

extern const unsigned scalar_places[][2];  // for each launch, the first argument that is a scalar, and their count

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  unsigned cluster = 1, is_dependent = 0;
  for (const cudaLaunchAttribute* each = config->attrs; each < config->attrs + config->numAttrs; ++each) {
    if (each->id == cudaLaunchAttributeClusterDimension) cluster = each->val.clusterDim.x;
    if (each->id == cudaLaunchAttributeProgrammaticStreamSerialization)
      is_dependent = each->val.programmaticStreamSerializationAllowed;
  }
  printf("[\"launch\", %u, %u, %zu, %u, %u", config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes, cluster,
         is_dependent);
  static unsigned launches;
  const unsigned* place = scalar_places[launches++];
  for (unsigned i = 0; i < place[1]; ++i) printf(", %lld", *(long long*)arguments[place[0] + i]);
  puts("]");
#ifdef WITH_MEMORY  // the kernel, and each pointer with the word that it points to. A tensor map starts with its address
  printf("[\"memory\", %zu", (size_t)kernel);
  for (unsigned i = 0; i < place[0]; ++i) printf(", [%zu, %zu]", *(size_t*)arguments[i], **(size_t**)arguments[i]);
  puts("]");
#endif
  return config->stream != (cudaStream_t)7;
}

static CUresult tiled(CUtensorMap* map, int type, cuuint32_t rank, void* address, const cuuint64_t* shape,
                      const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps, int interleave,
                      int swizzle) {
  printf("[\"tiled\", %d", 16 << swizzle);
  PRINT_ALL(shape, rank) PRINT_ALL(strides, rank - 1) PRINT_ALL(box, rank)
  *(void**)map = address;
  return puts("]"), (size_t)map % 64 || (size_t)address % 16;
}

static CUresult im2col(CUtensorMap* map, int type, cuuint32_t rank, void* address, const cuuint64_t* shape,
                       const cuuint64_t* strides, const int* lower, const int* upper, cuuint32_t channels,
                       cuuint32_t pixels, const cuuint32_t* steps, int interleave, int swizzle) {
  printf("[\"im2col\", %d", 16 << swizzle);
  const cuuint32_t box[] = {channels, pixels};
  PRINT_ALL(shape, rank) PRINT_ALL(strides, rank - 1) PRINT_ALL(box, 2)
  PRINT_ALL(lower, 2) PRINT_ALL(upper, 2) PRINT_ALL(steps + 1, 2)
  *(void**)map = address;
  return puts("]"), (size_t)map % 64 || (size_t)address % 16;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  return *function = strcmp(name, "cuTensorMapEncodeTiled") ? (void*)im2col : (void*)tiled, 0;
}
