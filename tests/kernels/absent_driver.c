/* Stands in for libcuda.so.1 where there is no GPU. It runs nothing, and hands each launch to `on_launch`. */
#include <cuda.h>
#include <stdint.h>
#include <string.h>

void (*on_launch)(const CUlaunchConfig *config, CUfunction function, void **parameters);
CUresult launch_status;

static __thread CUcontext context;
static uintptr_t modules;
static char unloaded[1 << 16];

CUresult cuCtxGetCurrent(CUcontext *current) { *current = context; return 0; }
CUresult cuCtxSetCurrent(CUcontext current) { context = current; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) { *primary = (CUcontext)1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuDriverGetVersion(int *version) { *version = 99000; return 0; } /* past a fault of Blackwell's maps */
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "the absent driver refuses"; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) { *value = 232448; return 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { *status = 0; return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return CUDA_ERROR_NOT_SUPPORTED; } /* no graphs */
CUresult cuModuleUnload(CUmodule module) { unloaded[(uintptr_t)module] = 1; return 0; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)__sync_add_and_fetch(&modules, 1);
  return 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)(((uintptr_t)module << 40) + 8); /* wider than an int */
  return 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return 0;
}

/* The map holds the arguments themselves. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  struct { void *address; uint64_t sizes[5], strides[4]; uint32_t box[5]; uint8_t steps[5], rest[6]; } fields;
  const uint8_t rest[] = {type, rank, interleave, swizzle, promotion, fill};
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || (uintptr_t)address % 16 || !address) return CUDA_ERROR_INVALID_VALUE;
  memset(&fields, 0, sizeof fields);
  fields.address = address;
  for (unsigned axis = 0; axis < rank; axis++) {
    fields.sizes[axis] = sizes[axis], fields.box[axis] = box[axis], fields.steps[axis] = steps[axis];
    if (axis + 1 < rank) fields.strides[axis] = strides[axis];
  }
  memcpy(fields.rest, rest, sizeof rest);
  memcpy(memset(map, 0, sizeof *map), &fields, sizeof fields);
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  if (unloaded[(uintptr_t)function >> 40]) return CUDA_ERROR_INVALID_HANDLE;
  if (extra) return CUDA_ERROR_INVALID_VALUE;
  if (on_launch) on_launch(config, function, parameters);
  return launch_status;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_memory, CUstream stream, void **parameters, void **extra) {
  const CUlaunchConfig config = {x, y, z, block_x, block_y, block_z, shared_memory, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}

/* Triton links to these, and never calls them here. */
#define UNUSED(name) CUresult unused_##name(void) __asm__(#name); CUresult unused_##name(void) { return 0; }
UNUSED(cuCtxGetDevice) UNUSED(cuCtxGetLimit) UNUSED(cuCtxSetLimit)
