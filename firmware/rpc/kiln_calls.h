/* The built-in calls. The table is generated from these declarations, in this order. */
#ifndef KILN_CALLS_H
#define KILN_CALLS_H

#include "kiln_server.h"

/* A positive status from run or benchmark is the model's own. */
enum {
    KILN_ERROR_RANGE = -1001,
    KILN_ERROR_INPUTS_STALE = -1002,
    KILN_ERROR_NO_OUTPUTS = -1003
};

/* The three calls that read give at most `size` bytes from `offset` on, and the whole's size. */
KILN_CALL int kiln_call_describe(uint32_t offset, uint32_t size, uint32_t *total, kiln_bytes *part);

/* A piece may start anywhere up to the end of the one before it. */
KILN_CALL int kiln_call_write_input(uint32_t index, uint32_t offset, kiln_bytes part);

KILN_CALL int kiln_call_run(uint32_t *ticks_low, uint32_t *ticks_high, uint32_t *tick_hz);

/* Stops early after about a second, so that a host that gives up leaves no board busy. */
KILN_CALL int kiln_call_benchmark(uint32_t runs, uint32_t *ticks_low, uint32_t *ticks_high,
                                  uint32_t *tick_hz, uint32_t *runs_done);

KILN_CALL int kiln_call_read_output(uint32_t index, uint32_t offset, uint32_t size,
                                    uint32_t *total, kiln_bytes *part);

KILN_CALL int kiln_call_reset(void);

KILN_CALL int kiln_call_read_parameter(uint32_t id, uint32_t offset, uint32_t size,
                                       uint32_t *total, kiln_bytes *part);

KILN_CALL int kiln_call_stack(uint32_t *used, uint32_t *size);

#endif
