/* The machine behind both stand-ins: two cards whose memory is a byte count in a file, so that
 * several processes share them. Device memory is host address space that is never committed. */
#pragma once
#include <stddef.h>

enum { CARDS = 2, MAX_PROCESSES = 64 };

/* The card behind a device index under a visibility variable such as "1,0", or -1. */
int visible_card(const char *variable, int index);
int visible_count(const char *variable);

size_t card_total(int card);
size_t card_free(int card);

/* A process pays for its context on a card once, at first use. */
void open_context(int card);
int has_context(int card);

/* Physical memory, in whole pages; NULL when the card is full. */
void *take_pages(int card, size_t size);
void return_pages(void *pages);

/* Address space alone, page aligned. */
void *take_addresses(size_t size);

/* Both together, as a driver's malloc gives them. `card_release` is false for a stranger. */
void *card_allocate(int card, size_t size);
int card_release(void *pointer);

/* What a management library reports: processes with a context on the card. */
struct process_usage {
  int pid;
  size_t bytes;
};
int list_processes(int card, struct process_usage out[MAX_PROCESSES]);

/* Whether STANDIN_QUIRK names this behaviour; read at each call, so a test may change it. */
int has_quirk(const char *name);
