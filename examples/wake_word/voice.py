"""A small formant synthesizer, so that the example needs nobody's recordings."""

import numpy as np

RATE = 16000
# Three formants in Hz, and how loud the voice and the hiss are.
SOUNDS = {
    "a": (730, 1100, 2450, 1, 0),
    "e": (550, 1800, 2500, 1, 0),
    "h": (550, 1800, 2500, 0, 0.1),
    "i": (280, 2250, 3000, 0.6, 0),
    "l": (360, 1050, 2850, 0.5, 0),
    "n": (250, 1400, 2300, 0.3, 0),
    "o": (520, 900, 2400, 1, 0),
    "s": (400, 1700, 2600, 0, 0.4),
    "u": (320, 780, 2250, 0.6, 0),
}
WORDS = {"yes": "ieess", "no": "noou", "hello": "heloou"}


def speak(sounds, random):
    """In a voice of any pitch, size and pace. The peak is 1."""
    lengths = RATE * random.uniform(0.07, 0.1) * random.uniform(0.8, 1.2, len(sounds))
    time, middles = np.arange(int(lengths.sum())), np.cumsum(lengths) - lengths / 2
    targets = np.transpose([SOUNDS[sound] for sound in sounds])
    *formants, voice, hiss = (np.interp(time, middles, track) for track in targets)
    pitch = random.uniform(90, 240) * np.linspace(1, random.uniform(0.75, 1.15), len(time))
    numbers, size = np.arange(1, 3800 // pitch.max())[:, None], random.uniform(0.92, 1.12)
    gains = sum(
        weight / (1 + ((numbers * pitch - size * formant) / 90) ** 2)
        for weight, formant in zip((1, 0.5, 0.25), formants, strict=True)
    )
    buzz = (gains * np.sin(numbers * 2 * np.pi * np.cumsum(pitch) / RATE)).sum(axis=0)
    wave = voice * buzz + hiss * np.diff(random.normal(0, 0.3, len(time) + 2), 2)
    wave *= np.minimum(np.minimum(time, time[::-1]) / 300, 1)
    return wave / np.abs(wave).max()


def record(words, random):
    """Words between pauses, as PCM over noise, and the sample at which each ends. None babbles."""
    pieces, ends = [np.zeros(RATE // 2)], []
    for word in words:
        sounds = WORDS.get(word) or random.choice(list(SOUNDS), random.integers(2, 8))
        pieces.append(speak(sounds, random) * 2 ** random.uniform(11.5, 14.5))
        ends.append(sum(map(len, pieces)))
        pieces.append(np.zeros(int(RATE * random.uniform(0.45, 0.8))))
    wave = np.concatenate(pieces)
    noise = random.normal(0, 2 ** random.uniform(0, 7), len(wave))
    return np.rint(wave + noise).astype(np.int16), ends
