// Runs a network that `autotune export --whole` wrote, with the CUDA runtime alone, and prints its time.
//
//   autotune export resnet50.onnx --whole --shape input=8x3x224x224 --dtype float16 --name network -o out
//   nvcc -gencode=arch=compute_90a,code=sm_90a --prec-div=false -I out examples/run_network.c out/network.cu -o run
//   ./run out/network.weights [FILE...]
//
// The flags for your card stand in out/network.h. Each FILE holds an array's bytes: the inputs in order, which are
// otherwise zeros, and then the outputs, which are written. A range runs at its largest sizes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "network.h"

enum { CALLS = 200 };

#define CHECK(call) check(call, #call)

static void fail(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

static void check(cudaError_t error, const char* call) {
  if (error) fail(call, cudaGetErrorString(error));
}

static void* on_device(size_t bytes) {
  void* memory = NULL;
  if (bytes) CHECK(cudaMalloc(&memory, bytes));
  return memory;
}

static void load(void* memory, size_t bytes, const char* path, const char* heading) {
  FILE* file = fopen(path, "rb");
  char* host = malloc(bytes);
  if (!file || !host) fail(path, "cannot be read");
  if (fread(host, 1, bytes, file) != bytes || fgetc(file) != EOF) fail(path, "has the wrong length");
  if (memcmp(host, heading, strlen(heading))) fail(path, "is of another export");
  CHECK(cudaMemcpy(memory, host, bytes, cudaMemcpyHostToDevice));
  free(host);
  fclose(file);
}

static void save(const void* memory, size_t bytes, const char* path) {
  FILE* file = fopen(path, "wb");
  char* host = malloc(bytes);
  if (!file || !host) fail(path, "cannot be written");
  CHECK(cudaMemcpy(host, memory, bytes, cudaMemcpyDeviceToHost));
  if (fwrite(host, 1, bytes, file) != bytes || fclose(file)) fail(path, "cannot be written");
  free(host);
}

int main(int count, char** words) {
  const size_t bytes[] = NETWORK_ARRAY_BYTES;
  enum { ARRAYS = sizeof bytes / sizeof *bytes };
  if (count < 2 || count > 2 + ARRAYS) fail("usage", "run WEIGHTS [INPUT...] [OUTPUT...]");
  const int files = count - 2;
  cudaStream_t stream;  // a blocking one, which waits for the copies
  CHECK(cudaStreamCreate(&stream));

  void *weights = on_device(NETWORK_WEIGHTS_BYTES), *packed = on_device(NETWORK_PACKED_BYTES);
  load(weights, NETWORK_WEIGHTS_BYTES, words[1], NETWORK_WEIGHTS_HEADING);
  CHECK(network_prepare(weights, packed, stream));
  CHECK(cudaStreamSynchronize(stream));
  CHECK(cudaFree(weights));

  void *arrays[ARRAYS], *scratch = on_device(NETWORK_SCRATCH_BYTES);
  for (int i = 0; i < ARRAYS; ++i) {
    CHECK(cudaMemset(arrays[i] = on_device(bytes[i]), 0, bytes[i]));
    if (i < NETWORK_INPUTS && i < files) load(arrays[i], bytes[i], words[2 + i], "");
  }

  // As a graph, a call costs the host one launch.
  cudaGraph_t captured;
  cudaGraphExec_t graph;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  CHECK(network_run(NETWORK_ARRAYS(arrays), packed, scratch, NETWORK_LARGEST_SIZES stream));
  CHECK(cudaStreamEndCapture(stream, &captured));
  CHECK(cudaGraphInstantiate(&graph, captured, 0));

  cudaEvent_t start, end;
  float milliseconds;
  CHECK(cudaEventCreate(&start));
  CHECK(cudaEventCreate(&end));
  for (int call = -CALLS; call < CALLS; ++call) {  // the first half warms the device up
    if (!call) CHECK(cudaEventRecord(start, stream));
    CHECK(cudaGraphLaunch(graph, stream));
  }
  CHECK(cudaEventRecord(end, stream));
  CHECK(cudaStreamSynchronize(stream));
  CHECK(cudaEventElapsedTime(&milliseconds, start, end));
  printf("%.1f us a call\n", 1e3 * milliseconds / CALLS);

  for (int i = NETWORK_INPUTS; i < files; ++i) save(arrays[i], bytes[i], words[2 + i]);
  return 0;
}
