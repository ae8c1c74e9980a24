/* The process query of Ascend's management library. Both chips sit on one board. */
#include "ledger.h"

enum { OK = 0, INVALID_PARAMETER = -8001, NOT_SUPPORTED_IN_CONTAINER = -8013, BOARD = 4 };

struct process_memory {
  int pid;
  unsigned long bytes;
};

int dcmi_init(void) { return OK; }

int dcmi_get_card_id_device_id_from_logicid(int *board, int *chip, unsigned logical) {
  return *board = BOARD, *chip = logical, logical < CARDS ? OK : INVALID_PARAMETER;
}

int dcmi_get_device_resource_info(int board, int chip, struct process_memory *out, int *count) {
  if (board != BOARD) return INVALID_PARAMETER;
  if (has_quirk("refused")) return NOT_SUPPORTED_IN_CONTAINER;
  struct process_usage found[MAX_PROCESSES];
  *count = list_processes(chip, found);
  for (int i = 0; i < *count; i++) out[i] = (struct process_memory){found[i].pid, found[i].bytes};
  return OK;
}
