/* A cache of whole lines, which evicts the line of a set that was used least recently. */
#ifndef KILN_CACHE_H
#define KILN_CACHE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* The lines that a set holds form a ring in their order of use, closed by the set's own entry. */
typedef struct {
    struct link {
        uint32_t newer, older;
        bool is_held;
    } *links; /* each set's, and then each line's */
    uint32_t sets;
    int32_t *room; /* in each set */
    uint32_t last_miss;
    /* Whether a full set loses all its lines. Such a cache misses at least as often as the real one
     * does on the same reads, on any subsequence of them, and from any first contents. */
    bool is_pessimistic;
} cache_t;

static cache_t *new_cache(uint32_t capacity, uint32_t ways, uint32_t lines_in_memory) {
    cache_t *cache = calloc(1, sizeof *cache);
    if (!ways || ways > capacity) ways = capacity;
    cache->sets = ways ? capacity / ways : 1;
    cache->links = calloc(cache->sets + lines_in_memory, sizeof *cache->links);
    cache->room = calloc(cache->sets, sizeof *cache->room);
    cache->last_miss = lines_in_memory;
    for (uint32_t set = 0; set < cache->sets; set++) {
        cache->links[set] = (struct link){set, set, false};
        cache->room[set] = (int32_t)ways;
    }
    return cache;
}

static inline void evict(cache_t *cache, uint32_t set, uint32_t entry) {
    struct link *links = cache->links;
    links[links[entry].newer].older = links[entry].older;
    links[links[entry].older].newer = links[entry].newer;
    links[entry].is_held = false;
    cache->room[set]++;
}

static inline void empty_set(cache_t *cache, uint32_t set) {
    while (cache->links[set].newer != set) evict(cache, set, cache->links[set].newer);
}

static void empty_cache(cache_t *cache) {
    for (uint32_t set = 0; set < cache->sets; set++) empty_set(cache, set);
}

static inline bool holds(const cache_t *cache, uint32_t line) {
    return cache->links[cache->sets + line].is_held;
}

enum outcome { HIT, MISS, MISS_ON_NEXT_LINE };

static inline enum outcome use_line(cache_t *cache, uint32_t line) {
    struct link *links = cache->links;
    const uint32_t set = cache->sets > 1 ? line % cache->sets : 0, entry = cache->sets + line;
    if (links[set].older == entry) return HIT;
    const bool was_held = links[entry].is_held;
    if (was_held) evict(cache, set, entry);
    else if (cache->is_pessimistic && !cache->room[set]) empty_set(cache, set);
    links[entry] = (struct link){.newer = set, .older = links[set].older, .is_held = true};
    links[links[set].older].newer = entry;
    links[set].older = entry;
    if (--cache->room[set] < 0) evict(cache, set, links[set].newer);
    if (was_held) return HIT;
    const bool is_next = !cache->is_pessimistic && line == cache->last_miss + 1;
    cache->last_miss = line;
    return is_next ? MISS_ON_NEXT_LINE : MISS;
}

#endif
