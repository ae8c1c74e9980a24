/* The memory calls of CANN's runtime, libascendcl. No kernel runs. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "ledger.h"

#define VISIBLE "ASCEND_RT_VISIBLE_DEVICES"
#define CANN_VERSION "9.1.0"
#define GRAPH_BYTES ((size_t)2 << 20)

enum {
  OK = 0,
  BAD_PARAMETER = 107000,
  BAD_DEVICE = 107001,
  NO_CONTEXT = 107002,
  OUT_OF_MEMORY = 207001,
  INTERNAL_ERROR = 507899,
};

static __thread int current = -1;
static __thread int last_error;
static __thread const char *last_message;
static int has_default_device;

static int fail(int error) {
  last_message = "stand-in failure";
  return last_error = error;
}

/* The thread's card, or -1. From CANN 8.3, torch_npu makes device 0 every thread's default. */
static int card(void) {
  if (current < 0 && has_default_device) current = 0;
  int card = visible_card(VISIBLE, current);
  if (card >= 0) open_context(card);
  return card;
}

int aclrtPeekAtLastError(int level) { return last_error; }
int aclrtGetLastError(int level) {
  int error = last_error;
  last_error = OK;
  return error;
}
const char *aclGetRecentErrMsg(void) {
  const char *message = last_message;
  last_message = NULL;
  return message;
}

/* Devices. */
int aclInit(const char *config) {
  return has_default_device = config && strstr(config, "acl_default"), OK;
}
const char *aclrtGetSocName(void) { return "Ascend910B4"; }
int aclsysGetCANNVersion(int package, char *version) { return strcpy(version, CANN_VERSION), OK; }
int aclsysGetVersionStr(char *package, char *version) { return strcpy(version, CANN_VERSION), OK; }
int aclrtGetSysParamOpt(int option, int64_t *value) { return *value = 0, OK; }
int aclGetDeviceCapability(uint32_t index, int kind, int64_t *value) { return *value = 0, OK; }
int aclrtGetDeviceCount(uint32_t *count) { return *count = visible_count(VISIBLE), OK; }
int aclrtSetDevice(int32_t index) {
  if (visible_card(VISIBLE, index) < 0) return BAD_DEVICE;
  return current = index, card(), OK;
}
int aclrtGetDevice(int32_t *index) {
  if (current < 0 && !has_default_device) return NO_CONTEXT;
  return *index = current < 0 ? 0 : current, OK;
}
int aclrtDeviceGetUuid(int32_t index, char uuid[16]) {
  return memset(uuid, 0, 16), uuid[15] = visible_card(VISIBLE, index) + 1, OK;
}
int aclrtGetCurrentContext(intptr_t *context) {
  return card() < 0 ? NO_CONTEXT : (*context = current + 1, OK);
}
int aclrtSetCurrentContext(intptr_t context) { return current = context - 1, OK; }
int aclrtGetPrimaryCtxState(int32_t index, uint32_t *flags, int32_t *active) {
  return *active = has_context(visible_card(VISIBLE, index)), OK;
}

/* Memory. */
int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total_bytes) {
  if (card() < 0) return NO_CONTEXT;
  if (has_quirk("broken-device")) return fail(INTERNAL_ERROR);
  *free_bytes = card_free(card());
  *total_bytes = card_total(card());
  return OK;
}
int aclrtMallocAlign32(void **out, size_t size, int policy) {
  if (card() < 0) return NO_CONTEXT;
  if (!size) return fail(BAD_PARAMETER);
  if (has_quirk("broken-device")) return fail(INTERNAL_ERROR);
  return (*out = card_allocate(card(), size)) ? OK : fail(OUT_OF_MEMORY);
}
int aclrtMalloc(void **out, size_t size, int policy) {
  return aclrtMallocAlign32(out, size ? size + 32 : 0, policy);
}
int aclrtFree(void *pointer) { return card_release(pointer) ? OK : fail(BAD_PARAMETER); }
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size) {
  return memmove(to, from, size), OK;
}
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size) {
  return aclrtMemcpy(to, room, from, size);
}

/* Expandable segments. */
int aclrtReserveMemAddress(void **out, size_t size) { return *out = take_addresses(size), OK; }
int aclrtMallocPhysical(void **handle, size_t size) {
  if (card() < 0) return NO_CONTEXT;
  return (*handle = take_pages(card(), size)) ? OK : fail(OUT_OF_MEMORY);
}
int aclrtFreePhysical(void *handle) { return return_pages(handle), OK; }

/* Streams and events are always idle. A captured graph takes one page from the driver. */
struct stream {
  void *graph;
};
int aclrtCreateStream(void **out) { return *out = calloc(1, sizeof(struct stream)), OK; }
int aclrtCreateStreamWithConfig(void **out) { return aclrtCreateStream(out); }
int aclrtCreateEvent(void **out) { return *out = malloc(1), OK; }
int aclrtCreateEventWithFlag(void **out) { return aclrtCreateEvent(out); }
int aclrtCreateEventExWithFlag(void **out) { return aclrtCreateEvent(out); }
int aclrtQueryEventStatus(void *event, int *complete) { return *complete = 1, OK; }
int aclmdlRICaptureBegin(struct stream *stream, int mode) {
  return (stream->graph = take_pages(card(), GRAPH_BYTES)) ? OK : fail(OUT_OF_MEMORY);
}
int aclmdlRICaptureGetInfo(struct stream *stream, int *active, void **graph) {
  if (graph) *graph = stream ? stream->graph : NULL;
  return *active = stream && stream->graph, OK;
}
int aclmdlRICaptureEnd(struct stream *stream, void **graph) {
  return *graph = stream->graph, stream->graph = NULL, OK;
}
int aclmdlRIDestroy(void *graph) { return return_pages(graph), OK; }
