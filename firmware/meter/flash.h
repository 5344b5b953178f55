/* Flash behind caches of whole lines. Any line can go anywhere in a cache, which evicts the one
 * that was used least recently. Lines are numbered from 1. */
#ifndef KILN_FLASH_H
#define KILN_FLASH_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* The lines that are held form a ring in their order of use, closed by the entry 0. */
typedef struct {
    struct link {
        uint32_t newer, older;
        bool is_held;
    } *ring;
    int64_t room;
} cache_t;

static cache_t *new_cache(int64_t capacity, uint32_t lines_in_flash) {
    cache_t *cache = malloc(sizeof *cache);
    *cache = (cache_t){calloc(lines_in_flash + 1, sizeof *cache->ring), capacity};
    return cache;
}

static inline void evict(cache_t *cache, uint32_t line) {
    struct link *ring = cache->ring;
    ring[ring[line].newer].older = ring[line].older;
    ring[ring[line].older].newer = ring[line].newer;
    ring[line].is_held = false;
    cache->room++;
}

/* Uses a line, and says whether it had to come from flash. */
static inline bool misses(cache_t *cache, uint32_t line) {
    struct link *ring = cache->ring;
    if (ring[0].older == line) return false;
    const bool was_held = ring[line].is_held;
    if (was_held) evict(cache, line);
    ring[line] = (struct link){.newer = 0, .older = ring[0].older, .is_held = true};
    ring[ring[0].older].newer = line;
    ring[0].older = line;
    if (--cache->room < 0) evict(cache, ring[0].newer);
    return !was_held;
}

#endif
