#define _GNU_SOURCE
#include "ledger.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MiB ((size_t)1 << 20)
#define PAGE (2 * MiB)
#define CONTEXT (300 * MiB)
#define HOST_PID_OFFSET 5000000 /* above any PID that Linux hands out */

struct account {
  _Atomic int pid;
  _Atomic size_t bytes[CARDS];
};
struct pages {
  void *address;
  size_t size;
  int card;
};

static struct account *accounts, *own;
static pthread_once_t opened = PTHREAD_ONCE_INIT;
static void *allocations; /* a search tree of `struct pages`, by address */
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

static int is_alive(struct account *account) {
  return account == own || (account->pid && kill(account->pid, 0) == 0);
}

static void open_account(void) {
  size_t size = MAX_PROCESSES * sizeof *accounts;
  int file = open(getenv("STANDIN_LEDGER"), O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, size)) abort();
  accounts = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  lockf(file, F_LOCK, 0);
  for (struct account *account = accounts; account < accounts + MAX_PROCESSES; account++)
    if (!is_alive(account)) {
      memset(account, 0, sizeof *account);
      if (!own) own = account;
    }
  own->pid = getpid();
  close(file);
}

static _Atomic size_t *own_bytes(int card) {
  pthread_once(&opened, open_account);
  return &own->bytes[card];
}

int has_quirk(const char *name) {
  const char *quirk = getenv("STANDIN_QUIRK");
  return quirk && !strcmp(quirk, name);
}

int visible_card(const char *variable, int index) {
  const char *list = getenv(variable);
  int cards[CARDS] = {0, 1};
  int count = list ? sscanf(list, "%d,%d", &cards[0], &cards[1]) : CARDS;
  return index >= 0 && index < count && cards[index] < CARDS ? cards[index] : -1;
}

int visible_count(const char *variable) {
  int count = 0;
  while (visible_card(variable, count) >= 0) count++;
  return count;
}

size_t card_total(int card) { return (card ? 32768 : 65536) * MiB; }

size_t card_free(int card) {
  size_t used = *own_bytes(card);
  for (struct account *account = accounts; account < accounts + MAX_PROCESSES; account++)
    if (account != own && account->bytes[card] && is_alive(account)) used += account->bytes[card];
  return used < card_total(card) ? card_total(card) - used : 0;
}

int has_context(int card) { return *own_bytes(card) > 0; }

void open_context(int card) {
  if (!has_context(card)) *own_bytes(card) = CONTEXT;
}

void *take_pages(int card, size_t size) {
  open_context(card);
  if (size > card_free(card)) return NULL;
  struct pages *pages = malloc(sizeof *pages);
  *pages = (struct pages){NULL, (size + PAGE - 1) / PAGE * PAGE, card};
  *own_bytes(card) += pages->size;
  return pages;
}

void return_pages(void *handle) {
  struct pages *pages = handle;
  *own_bytes(pages->card) -= pages->size;
  free(pages);
}

/* Addresses move one way, so that allocators which break ties by address behave the same each
 * run: down as NVIDIA's mostly do, or up as Ascend's. */
void *take_addresses(size_t size) {
  static _Atomic uintptr_t edge = (uintptr_t)0x300000000000;
  size_t span = (size + PAGE - 1) / PAGE * PAGE;
#ifdef RISING_ADDRESSES
  void *address = (void *)((edge += span) - span);
#else
  void *address = (void *)(edge -= span);
#endif
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  if (mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0) != address) abort();
  return address;
}

static int by_address(const void *left, const void *right) {
  const struct pages *a = left, *b = right;
  return (a->address > b->address) - (a->address < b->address);
}

void *card_allocate(int card, size_t size) {
  struct pages *pages = take_pages(card, size);
  if (!pages) return NULL;
  pages->address = take_addresses(pages->size);
  pthread_mutex_lock(&allocations_lock);
  tsearch(pages, &allocations, by_address);
  pthread_mutex_unlock(&allocations_lock);
  return pages->address;
}

int card_release(void *pointer) {
  struct pages wanted = {.address = pointer};
  pthread_mutex_lock(&allocations_lock);
  struct pages **node = tfind(&wanted, &allocations, by_address), *pages = node ? *node : NULL;
  if (pages) tdelete(pages, &allocations, by_address);
  pthread_mutex_unlock(&allocations_lock);
  if (!pages) return 0;
  munmap(pages->address, pages->size);
  return_pages(pages);
  return 1;
}

int list_processes(int card, struct process_usage out[MAX_PROCESSES]) {
  pthread_once(&opened, open_account);
  int count = 0;
  for (struct account *account = accounts; account < accounts + MAX_PROCESSES; account++)
    if (account->bytes[card] && is_alive(account))
      out[count++] = (struct process_usage){
          account->pid + (has_quirk("host-pids") ? HOST_PID_OFFSET : 0),
          has_quirk("zero-usage") ? 0 : account->bytes[card]};
  return count;
}
