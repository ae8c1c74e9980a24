/* The memory calls of the CUDA runtime and driver, for LD_PRELOAD. No kernel runs. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "ledger.h"

#define VISIBLE "CUDA_VISIBLE_DEVICES"
#define GRAPH_BYTES ((size_t)2 << 20)

static __thread int current;
static __thread cudaError_t last_error;

static cudaError_t fail(cudaError_t error) { return last_error = error; }
static int card(void) {
  int card = visible_card(VISIBLE, current);
  open_context(card);
  return card;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

/* Devices. */
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDevice(int *index) { return *index = current, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) {
  return (*count = visible_count(VISIBLE)) ? cudaSuccess : fail(cudaErrorNoDevice);
}
cudaError_t cudaSetDevice(int index) {
  if (visible_card(VISIBLE, index) < 0) return fail(cudaErrorInvalidDevice);
  current = index;
  card();
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
  int card = visible_card(VISIBLE, index);
  *properties = (struct cudaDeviceProp){.name = "Stand-in GPU",
                                        .totalGlobalMem = card_total(card),
                                        .major = 9,
                                        .multiProcessorCount = 132,
                                        .warpSize = 32,
                                        .integrated = has_quirk("integrated")};
  properties->uuid.bytes[15] = card + 1;
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize(void) { return cudaSuccess; }

/* Memory. */
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  if (has_quirk("broken-device")) return fail(cudaErrorECCUncorrectable);
  *free_bytes = card_free(card());
  *total_bytes = card_total(card());
  return cudaSuccess;
}
cudaError_t cudaMalloc(void **out, size_t size) {
  if (has_quirk("broken-device")) return fail(cudaErrorECCUncorrectable);
  if (!size) return *out = NULL, cudaSuccess;
  return (*out = card_allocate(card(), size)) ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}
cudaError_t cudaFree(void *pointer) {
  return !pointer || card_release(pointer) ? cudaSuccess : fail(cudaErrorInvalidValue);
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return memmove(to, from, size), cudaSuccess;
}

/* The driver's own pool, behind `backend:cudaMallocAsync`. It keeps freed memory until trimmed, but
 * never uses it again. As the header says, a reset puts a high watermark at zero. */
struct CUmemPoolHandle_st {
  uint64_t figures[cudaMemPoolAttrUsedMemHigh + 1];
  struct lent {
    void *pointer;
    size_t size;
    int freed;
    struct lent *next;
  } *lent;
};
static struct CUmemPoolHandle_st pools[CARDS];
static void count(cudaMemPool_t pool, enum cudaMemPoolAttr current, int64_t change) {
  uint64_t *figure = pool->figures + current, *high = figure + 1;
  if ((*figure += change) > *high && change > 0) *high = *figure;
}
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int index) {
  return *pool = pools + visible_card(VISIBLE, index), cudaSuccess;
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr which, void *value) {
  return *(uint64_t *)value = pool->figures[which], cudaSuccess;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr which, void *value) {
  return pool->figures[which] = 0, cudaSuccess;
}
cudaError_t cudaMallocAsync(void **out, size_t size, cudaStream_t stream) {
  if (cudaMalloc(out, size)) return last_error;
  cudaMemPool_t pool = pools + card();
  struct lent *lent = malloc(sizeof *lent);
  *lent = (struct lent){*out, size, 0, pool->lent};
  pool->lent = lent;
  count(pool, cudaMemPoolAttrUsedMemCurrent, size);
  return count(pool, cudaMemPoolAttrReservedMemCurrent, size), cudaSuccess;
}
cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
  struct lent *lent = pools[card()].lent;
  while (lent->pointer != pointer) lent = lent->next;
  lent->freed = 1;
  return count(pools + card(), cudaMemPoolAttrUsedMemCurrent, -lent->size), cudaSuccess;
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) {
  for (struct lent *lent = pool->lent; lent; lent = lent->next)
    if (lent->freed && card_release(lent->pointer))
      count(pool, cudaMemPoolAttrReservedMemCurrent, -lent->size);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetGraphMemAttribute(int index, enum cudaGraphMemAttributeType which,
                                           void *value) {
  return *(uint64_t *)value = 0, cudaSuccess;
}
cudaError_t cudaDeviceSetGraphMemAttribute(int index, enum cudaGraphMemAttributeType which,
                                           void *value) {
  return cudaSuccess;
}
cudaError_t cudaDeviceGraphMemTrim(int index) { return cudaSuccess; }

/* Streams are always idle. A stream's handle points to the number of its capture, or to zero. */
struct CUstream_st {
  unsigned long long capture;
};
static unsigned long long capture_of(cudaStream_t stream) {
  return (uintptr_t)stream > (uintptr_t)cudaStreamPerThread ? stream->capture : 0;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return *stream = calloc(1, sizeof **stream), cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaSuccess; }

/* Graphs hold no nodes; an executable takes one page from the driver. */
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *capture, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  if (capture) *capture = capture_of(stream);
  if (graph) *graph = (cudaGraph_t)capture_of(stream);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  static _Atomic unsigned long long captures;
  return stream->capture = ++captures, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  return *graph = (cudaGraph_t)stream->capture, stream->capture = 0, cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  return *count = 1, cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  *executable = take_pages(card(), GRAPH_BYTES);
  return *executable ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return return_pages(executable), cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return cudaSuccess; }

/* A launch fails loudly, or tensors would hold garbage. */
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  return fail(cudaErrorNotSupported);
}
cudaError_t __cudaLaunchKernel(void) { return fail(cudaErrorNotSupported); }

/* The driver, reached as libcuda.so.1 or through the runtime's look-up. */
static int unmodelled(void) {
  fputs("CUDA stand-in: unmodelled driver call\n", stderr);
  return cudaErrorNotSupported;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = unmodelled;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) {
  return *flags = 0, *active = has_context(visible_card(VISIBLE, index)), 0;
}
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 0, 0; }
int cuLogsRegisterCallback(void) { return 0; }

/* Expandable segments. */
int cuMemGetAllocationGranularity(size_t *size, const void *properties, int option) {
  return *size = 2 << 20, 0;
}
int cuMemAddressReserve(void **out, size_t size) { return *out = take_addresses(size), 0; }
int cuMemAddressFree(void *address, size_t size) { return munmap(address, size); }
int cuMemCreate(void **handle, size_t size) {
  return (*handle = take_pages(card(), size)) ? 0 : cudaErrorMemoryAllocation;
}
int cuMemRelease(void *handle) { return return_pages(handle), 0; }
int cuMemMap(void) { return 0; }
int cuMemUnmap(void) { return 0; }
int cuMemSetAccess(void) { return 0; }
