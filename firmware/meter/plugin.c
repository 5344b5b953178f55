/* A QEMU plugin that adds up the prices of executed instructions, in several accounts.
 *
 *   -plugin meter.so,prices=FILE,bill=FILE,jump=N
 *
 * Each line of `prices` has an instruction's address in hex, its price, and the account that opens
 * there, or -1; addresses ascend. A block of code that is not reached by falling through costs
 * `jump` more. Account 0 is not charged: opening it appends the others to `bill`, on one line, as
 * pairs of instructions and price, and clears them.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Distributions ship no header. Of these functions, only one differs between versions. */
typedef struct qemu_plugin_tb tb_t;
typedef struct qemu_plugin_insn insn_t;
size_t qemu_plugin_tb_n_insns(const tb_t *tb);
insn_t *qemu_plugin_tb_get_insn(const tb_t *tb, size_t index);
uint64_t qemu_plugin_insn_vaddr(const insn_t *insn);
size_t qemu_plugin_insn_size(const insn_t *insn);
#if INTERFACE_VERSION >= 7
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(tb_t *, void *),
                                           void *data);
#else
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, tb_t *));
#endif
void qemu_plugin_register_vcpu_tb_exec_cb(tb_t *tb, void (*callback)(unsigned, void *), int flags,
                                          void *data);

int qemu_plugin_version = INTERFACE_VERSION;

typedef struct {
    uint64_t instructions, price;
} total_t;

typedef struct {
    uint64_t address;
    unsigned price;
    int opens;
} entry_t;

typedef struct {
    uint64_t first, next;
    total_t cost;
    int opens;
} block_t;

static entry_t *entries;
static total_t *accounts;
static size_t entry_count;
static int account_count = 1, open_account;
static unsigned jump;
static uint64_t fall_through;
static FILE *bill;

static void settle(void) {
    for (int i = 1; i < account_count; i++) {
        fprintf(bill, "%" PRIu64 " %" PRIu64 " ", accounts[i].instructions, accounts[i].price);
    }
    fputc('\n', bill);
    fflush(bill);
    memset(accounts, 0, account_count * sizeof *accounts);
}

static void charge(unsigned cpu, void *data) {
    const block_t *block = data;
    (void)cpu;
    if (block->opens == 0 && open_account != 0) settle();
    if (block->opens >= 0) open_account = block->opens;
    accounts[open_account].instructions += block->cost.instructions;
    accounts[open_account].price += block->cost.price + jump * (block->first != fall_through);
    fall_through = block->next;
}

static int by_address(const void *address, const void *entry) {
    const uint64_t a = *(const uint64_t *)address, b = ((const entry_t *)entry)->address;
    return (a > b) - (a < b);
}

#if INTERFACE_VERSION >= 7
static void appraise(tb_t *tb, void *unused) {
#else
static void appraise(uint64_t unused, tb_t *tb) {
#endif
    block_t *block = calloc(1, sizeof *block);
    (void)unused;
    block->opens = -1;
    block->cost.instructions = qemu_plugin_tb_n_insns(tb);
    for (size_t i = 0; i < block->cost.instructions; i++) {
        const insn_t *insn = qemu_plugin_tb_get_insn(tb, i);
        const uint64_t address = qemu_plugin_insn_vaddr(insn);
        const entry_t *entry = bsearch(&address, entries, entry_count, sizeof *entry, by_address);
        if (i == 0) block->first = address;
        block->next = address + qemu_plugin_insn_size(insn);
        /* At a page's end, QEMU 7.2 adds its peek at the next Thumb instruction to the size. */
        if (entry && entry + 1 < entries + entry_count && entry[1].address < block->next) {
            block->next = entry[1].address;
        }
        block->cost.price += entry ? entry->price : 1;
        if (entry && entry->opens >= 0) block->opens = entry->opens;
    }
    qemu_plugin_register_vcpu_tb_exec_cb(tb, charge, 0, block);
}

static void read_prices(FILE *file) {
    entry_t entry;
    while (fscanf(file, "%" SCNx64 " %u %d", &entry.address, &entry.price, &entry.opens) == 3) {
        entries = realloc(entries, ++entry_count * sizeof entry);
        entries[entry_count - 1] = entry;
        if (entry.opens >= account_count) account_count = entry.opens + 1;
    }
    accounts = calloc(account_count, sizeof *accounts);
    fclose(file);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    FILE *prices = NULL;
    (void)info;
    for (int i = 0; i < argc; i++) {
        if (!strncmp(argv[i], "prices=", 7)) prices = fopen(argv[i] + 7, "r");
        if (!strncmp(argv[i], "bill=", 5)) bill = fopen(argv[i] + 5, "w");
        sscanf(argv[i], "jump=%u", &jump);
    }
    if (!prices || !bill) return 1;
    read_prices(prices);
#if INTERFACE_VERSION >= 7
    qemu_plugin_register_vcpu_tb_trans_cb(id, appraise, NULL);
#else
    qemu_plugin_register_vcpu_tb_trans_cb(id, appraise);
#endif
    return 0;
}
