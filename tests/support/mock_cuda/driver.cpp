// Stands in for the CUDA driver, whose virtual memory expandable segments use, and for NVML.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <vector>

#include "card.h"

namespace {

template <class T, class Value>
CUresult answer(T* out, Value value) {
  *out = (T)value;  // Handles and addresses are pointers in one place and integers in another.
  return CUDA_SUCCESS;
}

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

constexpr int kNvmlSuccess = 0, kNvmlNotSupported = 3, kNvmlInsufficientSize = 7;

struct NvmlMemory {
  unsigned long long total, free, used;
};

struct NvmlProcess {
  unsigned pid;
  unsigned long long used_bytes;
};

struct NvmlProcessV3 : NvmlProcess {
  unsigned gpu_instance = ~0u, compute_instance = ~0u;
};

// This process, and one with pid 1 that holds `others_bytes`.
template <class Process>
int list_processes(unsigned* count, Process* out) {
  std::vector<NvmlProcess> processes = {{unsigned(getpid()), size_t(mock_card.used_bytes)}};
  if (mock_card.others_bytes > 0) processes.push_back({1, size_t(mock_card.others_bytes)});
  const unsigned capacity = *count;
  *count = processes.size();
  if (capacity < *count) return kNvmlInsufficientSize;
  for (const NvmlProcess& process : processes) *out++ = {process};
  return kNvmlSuccess;
}

}  // namespace

extern "C" {

// torch finds the driver's functions through the runtime.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  static void* library = dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD);
  void* function = dlsym(library, name);
  *out = function ? function : reinterpret_cast<void*>(not_supported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The device and its context

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* device, int) { return answer(device, 0); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return answer(value, 0); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, &mock_card); }
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) { return CUDA_SUCCESS; }
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return answer(text, cudaGetErrorString(cudaError_t(error)));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, 1);
}

// Virtual memory. The handle of an allocation is its size.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return answer(bytes, kPageBytes);
}

CUresult cuMemAddressReserve(CUdeviceptr* out, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  if (!mock_card.has_virtual_memory) return CUDA_ERROR_NOT_SUPPORTED;
  void* start = map_pages(nullptr, bytes, PROT_NONE);
  if (!start) return CUDA_ERROR_OUT_OF_MEMORY;
  add_region(start, bytes, Place::kDevice);
  return answer(out, start);
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  remove_region(reinterpret_cast<void*>(start), Place::kDevice);
  munmap(reinterpret_cast<void*>(start), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  return take(Place::kDevice, bytes) ? answer(out, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle bytes) {
  give_back(Place::kDevice, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
  map_pages(reinterpret_cast<void*>(start), bytes, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  map_pages(reinterpret_cast<void*>(start), bytes, PROT_NONE);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

// NVML: what the allocator asks for its error message, and what a monitor reads.

int nvmlInit() { return kNvmlSuccess; }
int nvmlInit_v2() { return kNvmlSuccess; }
int nvmlInitWithFlags(unsigned) { return kNvmlSuccess; }
int nvmlShutdown() { return kNvmlSuccess; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer(version, CUDA_VERSION); }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, 1); }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** out) { return answer(out, new_handle()); }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** out) { return answer(out, new_handle()); }
int nvmlDeviceGetHandleByUUID(const char*, void** out) { return answer(out, new_handle()); }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }

int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  snprintf(text, size, "mock");
  return kNvmlSuccess;
}

int nvmlDeviceGetMemoryInfo(void*, NvmlMemory* out) {
  out->total = mock_card.total_bytes;
  out->free = mock_card.free_bytes();
  out->used = out->total - out->free;
  return kNvmlSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, NvmlProcess* out) {
  return list_processes(count, out);
}

int nvmlDeviceGetComputeRunningProcesses_v3(void*, unsigned* count, NvmlProcessV3* out) {
  return list_processes(count, out);
}

}  // extern "C"
