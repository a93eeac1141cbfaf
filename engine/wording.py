"""From a decoder's tokens to the caption that a user reads, and the faults that its wording gives away."""

from collections import Counter
from collections.abc import Sequence

from plaincap.data.clauses import words_in
from plaincap.data.findings import as_sentence
from plaincap.data.gist import is_among
from plaincap.data.vocab import Vocab
from plaincap.metrics.diagnosis import Rule, is_trusted, stated, words_of
from plaincap.metrics.negation import parse
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.voting import Ballot
from plaincap.nets.whole import WholeSGMT

CONFIRMED = 0.75  # the share of a detail's uses that must be right


def trusted_rule(checkpoint: Checkpoint) -> Rule | None:
    """The reader of diagnoses, if it is good enough to have a say in a slide's status."""
    return checkpoint.rule if checkpoint.rule and is_trusted(checkpoint.rule) else None


def head_subtype(checkpoint: Checkpoint, ballot: Ballot) -> str | None:
    if ballot.logits is None or not checkpoint.subtypes:
        return None
    return checkpoint.subtypes[int(ballot.logits.argmax())]


def follows_its_head(checkpoint: Checkpoint) -> bool:
    """Whether the model's captions always state the subtype that its head chose."""
    return isinstance(checkpoint.model, WholeSGMT) and checkpoint.model.config.own_words


def slide_caption(checkpoint: Checkpoint, ballot: Ballot) -> str:
    return caption_of(checkpoint, ballot.captions[0].tokens, head_subtype(checkpoint, ballot))


def caption_of(checkpoint: Checkpoint, tokens: Sequence[int], subtype: str | None) -> str:
    """What the decoder wrote. If it was told a subtype, the caption states that, and guesses at no detail."""
    caption = Vocab(**checkpoint.vocabulary).decode(tokens)
    if subtype is None or not follows_its_head(checkpoint):
        return caption
    if checkpoint.details is not None and not details_in(caption, subtype) <= set(checkpoint.details):
        return as_sentence(subtype)
    return stating(subtype, caption, trusted_rule(checkpoint))


def details_in(caption: str, subtype: str) -> set[str]:
    """The words by which a caption goes beyond its subtype's name."""
    return set(words_of(caption)) - set(words_of(subtype))


def confirmed_details(captions: Sequence[str], subtypes: Sequence[str], reports: Sequence[str]) -> list[str]:
    """The details that held-out slides' own reports bear out, nearly whenever the model writes them.

    A decoder writes "moderately differentiated" or "left" whether or not it can see that. Here its guesses show.
    """
    written: Counter[str] = Counter()
    right: Counter[str] = Counter()
    for caption, subtype, report in zip(captions, subtypes, reports, strict=True):
        details = details_in(caption, subtype)
        denied = {word.text for word in parse(caption) if word.denied}
        borne_out = {word.text for word in parse(report) if not word.denied or word.text in denied}
        written.update(details)
        right.update(details & borne_out)

    # Each word starts with one miss, so that one lucky guess proves nothing.
    return sorted(word for word in written if right[word] >= CONFIRMED * (written[word] + 1))


def stating(subtype: str, caption: str, rule: Rule | None) -> str:
    """The caption if it states this subtype, the subtype alone if it states another, and otherwise both."""
    said = stated(rule, caption) if rule else None
    if said == subtype:
        return caption
    if said is not None:
        return as_sentence(subtype)

    words = words_in(caption)
    has_the_name = all(is_among(word, words) for word in words_in(subtype))
    if has_the_name and rule is None:
        return caption
    return f"{as_sentence(subtype)} {caption}"
