/* NVML's process queries. Like the real library, it ignores CUDA_VISIBLE_DEVICES. */
#include <stdint.h>
#include <stdio.h>

#include "ledger.h"

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

struct process_info {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
};

int nvmlInit(void) { return OK; }
int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = CARDS, OK; }

/* A handle is the card's number plus one, which is also the last digit of its UUID. */
int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *handle) {
  return sscanf(uuid, "GPU-00000000-0000-0000-0000-%lx", handle) == 1 ? OK : NOT_FOUND;
}

int nvmlDeviceGetMigMode(uintptr_t handle, unsigned *current, unsigned *pending) {
  return *current = *pending = has_quirk("mig"), OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned *count,
                                            struct process_info *out) {
  if (has_quirk("refused")) return NO_PERMISSION;
  struct process_usage found[MAX_PROCESSES];
  unsigned room = *count;
  if ((*count = list_processes(handle - 1, found)) > room) return INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < *count; i++) out[i] = (struct process_info){found[i].pid, found[i].bytes};
  return OK;
}

/* torch binds these to name other processes in its out-of-memory message; it is told of none. */
int nvmlDeviceGetHandleByPciBusId_v2(void) { return OK; }
int nvmlDeviceGetComputeRunningProcesses(uintptr_t handle, unsigned *count) {
  return *count = 0, OK;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(void) { return NOT_SUPPORTED; }
