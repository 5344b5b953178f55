// Unicorn's hooks, which in Python would take minutes for each inference.

#include <stdbool.h>
#include <unicorn/unicorn.h>

#include "tally.h"

#define IT_STATE 0x0600fc00u

bool is_metering;
uint64_t blocks_left;
static bool is_block_metered; // since metering begins in the middle of a block

static void on_block(uc_engine *uc, uint64_t address, uint32_t size, void *unused) {
    if (!blocks_left) {
        uc_emu_stop(uc);
        return;
    }
    blocks_left--;
    is_block_metered = is_metering;
    if (is_metering) tally_block(address, address + size);
}

// To find the pc for an access's hook, Unicorn 2.1 restores the state of the IT block too. Nothing
// clears that again, and the next block of code would run as if it were conditional.
static void clear_it_state(uc_engine *uc) {
    uint32_t status;
    uc_reg_read(uc, UC_ARM_REG_CPSR, &status);
    if (!(status & IT_STATE)) return;
    status &= ~IT_STATE;
    uc_reg_write(uc, UC_ARM_REG_CPSR, &status);
}

static void on_access(uc_engine *uc, uc_mem_type type, uint64_t address, int size, int64_t value,
                      void *unused) {
    clear_it_state(uc);
    if (!is_block_metered) return;
    uint32_t pc;
    uc_reg_read(uc, UC_ARM_REG_PC, &pc);
    tally_access(pc, address, size);
}

uc_err add_hooks(uc_engine *uc) {
    uc_hook hook;
    uc_err error = uc_hook_add(uc, &hook, UC_HOOK_BLOCK, on_block, NULL, 1, 0);
    if (error) return error;
    return uc_hook_add(uc, &hook, UC_HOOK_MEM_READ | UC_HOOK_MEM_WRITE, on_access, NULL, 1, 0);
}
