/* A QEMU plugin that adds up what executed instructions cost, in several accounts.
 *
 *   -plugin meter.so,prices=FILE,bill=FILE[,SETTING=N]...
 *
 * Each line of `prices` has an instruction's address in hex, its price, the account that opens
 * there or -1, and whether it is priced as a load that overlaps the one before; addresses ascend.
 * Account 0 is not charged: opening it appends the others to `bill`, on one line, and clears them.
 * Each is three numbers: its work, its wait for code, and its wait for data.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "flash.h"

/* Distributions ship no header. Of these functions, only one differs between versions. */
typedef struct qemu_plugin_tb tb_t;
typedef struct qemu_plugin_insn insn_t;
size_t qemu_plugin_tb_n_insns(const tb_t *tb);
insn_t *qemu_plugin_tb_get_insn(const tb_t *tb, size_t index);
uint64_t qemu_plugin_insn_vaddr(const insn_t *insn);
size_t qemu_plugin_insn_size(const insn_t *insn);
unsigned qemu_plugin_mem_size_shift(uint32_t access);
#if INTERFACE_VERSION >= 7
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(tb_t *, void *),
                                           void *data);
#else
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, tb_t *));
#endif
void qemu_plugin_register_vcpu_tb_exec_cb(tb_t *tb, void (*callback)(unsigned, void *), int flags,
                                          void *data);
void qemu_plugin_register_vcpu_mem_cb(insn_t *insn,
                                      void (*callback)(unsigned, uint32_t, uint64_t, void *),
                                      int flags, int directions, void *data);
enum { LOADS_AND_STORES = 3 };

int qemu_plugin_version = INTERFACE_VERSION;

static int64_t jump; /* the price of a block that is not reached by falling through */
static int64_t flash_start, flash_end, wait_states, line_bytes = 4, prefetch;
static int64_t code_lines, data_lines; /* in the caches; with -1, data shares the code's */

typedef struct {
    uint64_t work, code_wait, data_wait;
} account_t;

typedef struct {
    uint64_t address;
    unsigned price;
    int opens, overlaps;
} entry_t;

/* The part of a block that lies in one line of flash. */
typedef struct {
    uint32_t line, work;
} stretch_t;

typedef struct {
    uint64_t first, next, price;
    int opens;
    size_t stretch_count;
    stretch_t stretches[];
} block_t;

static entry_t *entries;
static size_t entry_count;
static account_t *accounts, *open_account;
static int account_count = 1;
static FILE *bill;

static cache_t *code_cache, *data_cache;
static uint64_t fall_through;
static stretch_t running; /* the line of code in hand, and the work done on it so far */
static bool was_flash;    /* whether the last load or store went there */

/* 0 outside flash. */
static inline uint32_t line_of(uint64_t address) {
    if (address < (uint64_t)flash_start || address >= (uint64_t)flash_end) return 0;
    return 1 + (uint32_t)(address - flash_start) / (uint32_t)line_bytes;
}

static void settle(void) {
    for (const account_t *each = accounts + 1; each < accounts + account_count; each++) {
        fprintf(bill, "%" PRIu64 " %" PRIu64 " %" PRIu64 " ", each->work, each->code_wait,
                each->data_wait);
    }
    fputc('\n', bill);
    fflush(bill);
    memset(accounts, 0, account_count * sizeof *accounts);
}

/* A read of flash takes one cycle more than its wait states. A prefetch starts it early. */
static void fetch(stretch_t stretch, bool runs_on) {
    if (stretch.line != running.line) {
        if (misses(code_cache, stretch.line)) {
            int64_t wait = wait_states;
            if (prefetch && runs_on) wait = wait_states + 1 - running.work;
            open_account->code_wait += wait < 0 ? 0 : wait < wait_states ? wait : wait_states;
        }
        running = (stretch_t){stretch.line, 0};
    }
    running.work += stretch.work;
}

static void charge(unsigned cpu, void *data) {
    const block_t *block = data;
    const bool has_jumped = block->first != fall_through;
    (void)cpu;
    if (block->opens == 0 && open_account != accounts) settle();
    if (block->opens >= 0) open_account = accounts + block->opens;
    open_account->work += block->price + (has_jumped ? jump : 0);
    fall_through = block->next;
    if (open_account == accounts) return;
    for (size_t i = 0; i < block->stretch_count; i++) {
        fetch(block->stretches[i], i > 0 || !has_jumped);
    }
}

static void transfer(unsigned cpu, uint32_t access, uint64_t address, void *overlaps) {
    (void)cpu;
    if (open_account == accounts) return;
    uint64_t last_byte = address;
    if (address % 4) { /* the bus splits such an access into aligned ones */
        const unsigned bytes = 1u << qemu_plugin_mem_size_shift(access);
        if (address % bytes) open_account->work += bytes > 2 && address % 2 ? 2 : 1;
        last_byte += bytes - 1;
    }
    const uint32_t first = line_of(address);
    const bool is_flash = first != 0;
    if (is_flash && misses(data_cache, first)) open_account->data_wait += wait_states;
    if (is_flash && last_byte != address && line_of(last_byte) > first) {
        if (misses(data_cache, first + 1)) open_account->data_wait += wait_states;
    }
    /* Flash and RAM are on different buses, and loads overlap only within one. */
    if (overlaps && is_flash != was_flash) open_account->work++;
    was_flash = is_flash;
}

static int by_address(const void *address, const void *entry) {
    const uint64_t a = *(const uint64_t *)address, b = ((const entry_t *)entry)->address;
    return (a > b) - (a < b);
}

static void add_stretch(block_t *block, uint32_t line, unsigned work) {
    if (!line) return;
    if (!block->stretch_count || block->stretches[block->stretch_count - 1].line != line) {
        block->stretches[block->stretch_count++].line = line;
    }
    block->stretches[block->stretch_count - 1].work += work;
}

#if INTERFACE_VERSION >= 7
static void appraise(tb_t *tb, void *unused) {
#else
static void appraise(uint64_t unused, tb_t *tb) {
#endif
    static const entry_t unlisted = {.price = 1, .opens = -1};
    const size_t count = qemu_plugin_tb_n_insns(tb);
    block_t *block = calloc(1, sizeof *block + 2 * count * sizeof *block->stretches);
    (void)unused;
    block->opens = -1;
    for (size_t i = 0; i < count; i++) {
        insn_t *insn = qemu_plugin_tb_get_insn(tb, i);
        const uint64_t address = qemu_plugin_insn_vaddr(insn);
        const entry_t *entry = bsearch(&address, entries, entry_count, sizeof *entry, by_address);
        if (i == 0) block->first = address;
        block->next = address + qemu_plugin_insn_size(insn);
        /* At a page's end, QEMU 7.2 adds its peek at the next Thumb instruction to the size. */
        if (entry && entry + 1 < entries + entry_count && entry[1].address < block->next) {
            block->next = entry[1].address;
        }
        if (!entry) entry = &unlisted;
        block->price += entry->price;
        if (entry->opens >= 0) block->opens = entry->opens;
        /* An instruction that straddles two lines runs only once the second is there. */
        add_stretch(block, line_of(address), 0);
        add_stretch(block, line_of(block->next - 1), entry->price);
        if (wait_states) {
            qemu_plugin_register_vcpu_mem_cb(insn, transfer, 0, LOADS_AND_STORES,
                                             entry->overlaps ? block : NULL);
        }
    }
    qemu_plugin_register_vcpu_tb_exec_cb(tb, charge, 0, block);
}

static void read_prices(FILE *file) {
    entry_t e;
    while (fscanf(file, "%" SCNx64 " %u %d %d", &e.address, &e.price, &e.opens, &e.overlaps) == 4) {
        entries = realloc(entries, ++entry_count * sizeof e);
        entries[entry_count - 1] = e;
        if (e.opens >= account_count) account_count = e.opens + 1;
    }
    open_account = accounts = calloc(account_count, sizeof *accounts);
    fclose(file);
}

#define READ_SETTING(text, name) sscanf(text, #name "=%" SCNd64, &name)

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    FILE *prices = NULL;
    (void)info;
    for (int i = 0; i < argc; i++) {
        if (!strncmp(argv[i], "prices=", 7)) prices = fopen(argv[i] + 7, "r");
        if (!strncmp(argv[i], "bill=", 5)) bill = fopen(argv[i] + 5, "w");
        READ_SETTING(argv[i], jump);
        READ_SETTING(argv[i], flash_start);
        READ_SETTING(argv[i], flash_end);
        READ_SETTING(argv[i], wait_states);
        READ_SETTING(argv[i], line_bytes);
        READ_SETTING(argv[i], prefetch);
        READ_SETTING(argv[i], code_lines);
        READ_SETTING(argv[i], data_lines);
    }
    if (!prices || !bill) return 1;
    read_prices(prices);
    flash_start -= flash_start % line_bytes;
    code_cache = new_cache(code_lines, line_of(flash_end - 1));
    data_cache = data_lines < 0 ? code_cache : new_cache(data_lines, line_of(flash_end - 1));
#if INTERFACE_VERSION >= 7
    qemu_plugin_register_vcpu_tb_trans_cb(id, appraise, NULL);
#else
    qemu_plugin_register_vcpu_tb_trans_cb(id, appraise);
#endif
    return 0;
}
