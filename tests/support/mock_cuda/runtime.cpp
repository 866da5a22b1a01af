// Stands in for the CUDA runtime. Work is done when it is queued, so nothing ever waits.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "card.h"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

template <class T, class Value>
cudaError_t answer(T* out, Value value) {
  if (out) *out = static_cast<T>(value);
  return cudaSuccess;
}

cudaError_t synchronize() {
  mock_card.synchronizations++;
  return cudaSuccess;
}

cudaError_t allocate(void** out, size_t bytes, Place place) {
  if (bytes == 0) return answer(out, nullptr);
  if (!take(place, bytes)) return fail(cudaErrorMemoryAllocation);
  void* start = map_pages(nullptr, bytes, PROT_READ | PROT_WRITE);
  if (!start) {
    give_back(place, bytes);
    return fail(cudaErrorMemoryAllocation);
  }
  add_region(start, bytes, place);
  return answer(out, start);
}

cudaError_t release(void* start, Place place) {
  if (!start) return cudaSuccess;
  const size_t bytes = remove_region(start, place);
  if (bytes == 0) return fail(cudaErrorInvalidValue);
  give_back(place, bytes);
  munmap(start, bytes);
  return synchronize();
}

}  // namespace

extern "C" {

// build.py gives this body to every function of the runtime that is not written out here.
cudaError_t mock_missing(const char* name) {
  fprintf(stderr, "mock CUDA has no %s\n", name);
  return fail(cudaErrorNotSupported);
}

// Errors

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaErrorInvalidValue ? "invalid argument" : "operation not supported";
}

const char* cudaGetErrorName(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "cudaErrorMemoryAllocation";
  return error == cudaErrorInvalidValue ? "cudaErrorInvalidValue" : "cudaErrorNotSupported";
}

// The device

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int device) { return device ? fail(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceSynchronize() { return synchronize(); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 1); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "Mock CUDA");
  device->totalGlobalMem = mock_card.total_bytes;
  device->major = 8;  // The first with bf16.
  device->warpSize = 32;
  device->multiProcessorCount = 1;
  device->maxThreadsPerBlock = device->maxThreadsPerMultiProcessor = 1024;
  device->canMapHostMemory = device->unifiedAddressing = 1;
  return cudaSuccess;
}

// Device memory

cudaError_t cudaMalloc(void** out, size_t bytes) {
  const size_t pages = (bytes + kPageBytes - 1) / kPageBytes;
  return allocate(out, pages * kPageBytes, Place::kDevice);
}

cudaError_t cudaFree(void* start) { return release(start, Place::kDevice); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = mock_card.free_bytes();
  *total = mock_card.total_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  memmove(to, from, bytes);
  return synchronize();
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  *out = {};
  const Place place = place_of(address);
  if (place == Place::kNowhere) return cudaSuccess;
  out->type = place == Place::kDevice ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  out->devicePointer = const_cast<void*>(address);
  if (place == Place::kPinnedHost) out->hostPointer = out->devicePointer;
  return cudaSuccess;
}

// Pinned memory

cudaError_t cudaMallocHost(void** out, size_t bytes) {
  return allocate(out, bytes, Place::kPinnedHost);
}

cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) { return cudaMallocHost(out, bytes); }
cudaError_t cudaFreeHost(void* start) { return release(start, Place::kPinnedHost); }
cudaError_t cudaHostGetDevicePointer(void** out, void* start, unsigned) { return answer(out, start); }

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  if (place_of(start) != Place::kNowhere) return fail(cudaErrorHostMemoryAlreadyRegistered);
  if (!take(Place::kPinnedHost, bytes)) return fail(cudaErrorMemoryAllocation);
  add_region(start, bytes, Place::kPinnedHost);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  const size_t bytes = remove_region(start, Place::kPinnedHost);
  if (bytes == 0) return fail(cudaErrorHostMemoryNotRegistered);
  give_back(Place::kPinnedHost, bytes);
  return synchronize();
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -3);
}

cudaError_t cudaStreamCreate(cudaStream_t* out) { return answer(out, new_handle()); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreate(out); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  return cudaStreamCreate(out);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return synchronize(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* out) { return answer(out, new_handle()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronize(); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return answer(ms, 0); }

}  // extern "C"
