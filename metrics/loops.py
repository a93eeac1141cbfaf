"""Whether a caption goes round in circles, as a decoder's does when it has lost its way.

>>> loops("A dog runs on the grass on the grass."), loops("A man and a woman and a child.")
(True, False)
"""

from .wordings import words_of

SHORT_PHRASE = 2  # words. One this short must come three times in a row, and a longer one twice
LONGEST_PHRASE = 60
RUN = 4  # words
REPEATED_RUNS = 0.25  # a caption also loops if this share of its runs came earlier in it, however far back


def loops(caption: str) -> bool:
    words = words_of(caption)

    # A phrase of n words comes again at once if the next n words each equal the word n places back.
    for period in range(1, min(LONGEST_PHRASE, len(words) // 2) + 1):
        needed = 2 * period if period <= SHORT_PHRASE else period
        streak = 0
        for earlier, word in zip(words, words[period:], strict=False):
            streak = streak + 1 if word == earlier else 0
            if streak >= needed:
                return True

    runs = [tuple(words[start : start + RUN]) for start in range(len(words) - RUN + 1)]
    return len(runs) - len(set(runs)) > REPEATED_RUNS * len(runs)
