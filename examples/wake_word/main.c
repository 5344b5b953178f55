/* Prints the words that it hears in a WAV file, which stands in for a microphone. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "classifier.h"
#include "front_end.h"

#define RATE 16000
#define FRAMES_PER_GUESS 3
#define SURE 100 /* of the scores' codes, where 127 is certainty */
#define CHANNELS FRONT_END_OUTPUT0_COUNT

static const char *const words[CLASSIFIER_OUTPUT0_COUNT] = {NULL, "yes", "no", "hello"};

/* The two never run at once, so the classifier may use all but the front end's state. */
static union {
    front_end_arena_t front_end;
    struct {
        uint8_t front_end_state[FRONT_END_STATE_BYTES];
        classifier_arena_t classifier;
    } beside;
} arena;

static int8_t spectrogram[CLASSIFIER_INPUT0_COUNT]; /* the newest frame is last */

/* Turns the samples in the front end's input into one more frame. */
static void add_frame(void) {
    front_end_run(&arena.front_end);
    memmove(spectrogram, spectrogram + CHANNELS, sizeof spectrogram - CHANNELS);
    memcpy(spectrogram + sizeof spectrogram - CHANNELS, front_end_output0(&arena.front_end), CHANNELS);
}

/* The word that has just ended, or NULL. */
static const char *guess(void) {
    classifier_arena_t *const classifier = &arena.beside.classifier;
    classifier_init(classifier);
    memcpy(classifier_input0(classifier), spectrogram, sizeof spectrogram);
    classifier_run(classifier);
    for (int i = 0; i < CLASSIFIER_OUTPUT0_COUNT; i++) {
        if (classifier_output0(classifier)[i] >= SURE) return words[i];
    }
    return NULL;
}

/* Moves to the samples and counts them, or gives 0 for a file of another kind. */
static uint32_t find_samples(FILE *file) {
    struct { char name[4]; uint32_t bytes; } chunk;
    struct { uint16_t coding, channels; uint32_t rate, byte_rate; uint16_t step, bits; } format = {0};
    char head[12];
    if (!fread(head, sizeof head, 1, file) || memcmp(head + 8, "WAVE", 4) != 0) return 0;
    while (fread(&chunk, sizeof chunk, 1, file)) {
        const bool suits = format.channels == 1 && format.rate == RATE && format.bits == 16;
        if (memcmp(chunk.name, "data", 4) == 0) return suits ? chunk.bytes / 2 : 0;
        const long end = ftell(file) + chunk.bytes + chunk.bytes % 2;
        if (memcmp(chunk.name, "fmt ", 4) == 0 && !fread(&format, sizeof format, 1, file)) return 0;
        if (end < ftell(file) || fseek(file, end, SEEK_SET) != 0) return 0;
    }
    return 0;
}

int main(int count, char **arguments) {
    FILE *const file = count == 2 ? fopen(arguments[1], "rb") : NULL;
    const uint32_t frames = file ? find_samples(file) / FRONT_END_INPUT0_COUNT : 0;
    if (frames == 0) {
        fputs("Give -append a WAV file with one channel of 16 bits at 16 kHz.\n", stderr);
        return 1;
    }

    front_end_init(&arena.front_end);
    memset(spectrogram, FRONT_END_OUTPUT0_ZERO_POINT, sizeof spectrogram);
    const char *previous = NULL;
    int streak = 0;
    for (uint32_t frame = 1; frame <= frames; frame++) {
        if (!fread(front_end_input0(&arena.front_end), FRONT_END_INPUT0_BYTES, 1, file)) break;
        add_frame();
        if (frame % FRAMES_PER_GUESS != 0) continue;
        const char *const word = guess();
        streak = word == previous ? streak + 1 : 1;
        previous = word;
        if (word && streak == 2) puts(word); /* one guess alone may be a fluke */
    }
    return 0;
}

/* Reset and its stack are all the vectors that this needs. */
extern void _start(void);
static void (*const vectors[])(void) __attribute__((section(".vectors"), used)) = {
    (void (*)(void))0x20400000, _start};
