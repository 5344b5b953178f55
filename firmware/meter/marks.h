/* Charges marked code the most that it can take on any data. See host/tensorkiln/meter/bounds.py.
 *
 * A mark is an address that a run passes equally often on all data. */
#ifndef KILN_MARKS_H
#define KILN_MARKS_H

#include <stdint.h>

typedef struct {
    uint32_t to; /* the group of the mark at which it ends */
    uint32_t work;
    uint32_t first_read, end_read; /* in the list of lines that paths may read */
} path_t;

typedef struct {
    uint32_t address;
    uint32_t group; /* shared by the copies that a compiler has made of one mark */
    uint32_t first_path, last_path; /* in the list of paths. The last stands for all other ends. */
} path_mark_t;

enum { READS_CODE = 1 }; /* added to a line's address in that list */

/* The first of the sorted marks that is not before this address. */
static const path_mark_t *mark_from(const path_mark_t *marks, uint32_t count, uint32_t address) {
    while (count) {
        const uint32_t half = count / 2;
        if (marks[half].address < address) marks += half + 1, count -= half + 1;
        else count = half;
    }
    return marks;
}

#endif
