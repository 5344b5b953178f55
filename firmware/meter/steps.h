/* Lets harness.c run a sliced model one step at a time, each on a line of its own in the bill.
 * steps.bin gets three words for each: the place and the pause at which it started, and what it returned. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

__attribute__((noinline)) static int metered_step(MODEL_ARENA *arena) {
    const int status = MODEL_STEP(arena);
    __asm__ volatile("kiln_meter_step_end:");
    return status;
}

static int run_in_steps(MODEL_ARENA *arena) {
    static FILE *steps;
    int32_t place_and_pause[2], status;
    if (!steps) steps = fopen("steps.bin", "wb");
    MODEL_START(arena);
    do {
        memcpy(place_and_pause, arena->bytes, sizeof place_and_pause);
        status = metered_step(arena);
        const int32_t record[3] = {place_and_pause[0], place_and_pause[1], status};
        fwrite(record, sizeof record, 1, steps);
    } while (status == MODEL_MORE);
    return fflush(steps);
}
