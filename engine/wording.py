"""From a decoder's tokens to its caption. A `whole` model of version 0.2 has them corrected, as it had then."""

from collections.abc import Sequence

from plaincap.data.vocab import Vocab
from plaincap.data.words import as_sentence, words_in
from plaincap.metrics.diagnosis import Rule, is_trusted, stated
from plaincap.metrics.wordings import words_of
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.voting import Ballot
from plaincap.nets.whole import WholeSGMT


def trusted_rule(checkpoint: Checkpoint) -> Rule | None:
    """The reader of diagnoses, if it is good enough to have a say in a slide's status."""
    return checkpoint.rule if checkpoint.rule and is_trusted(checkpoint.rule) else None


def head_subtype(checkpoint: Checkpoint, ballot: Ballot) -> str | None:
    if ballot.logits is None or not checkpoint.subtypes:
        return None
    return checkpoint.subtypes[int(ballot.logits.argmax())]


def follows_its_head(checkpoint: Checkpoint) -> bool:
    """Whether it is such a model, whose captions always state the subtype that its head chose."""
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


def name_in_front(checkpoint: Checkpoint, ballot: Ballot) -> list[str]:
    """The reason for doubt, if `stating` has joined the subtype's name to a text that may say otherwise."""
    decoded = Vocab(**checkpoint.vocabulary).decode(ballot.captions[0].tokens)
    subtype = head_subtype(checkpoint, ballot) or ""
    if slide_caption(checkpoint, ballot) == f"{as_sentence(subtype)} {decoded}":
        return [f"{subtype!r} stands before a text that does not state it"]
    return []


def details_in(caption: str, subtype: str) -> set[str]:
    """The words by which a caption goes beyond its subtype's name."""
    return set(words_of(caption)) - set(words_of(subtype))


def stating(subtype: str, caption: str, rule: Rule | None) -> str:
    """The caption if it states this subtype, the subtype alone if it states another, and otherwise both."""
    said = stated(rule, caption) if rule else None
    if said == subtype:
        return caption
    if said is not None:
        return as_sentence(subtype)

    words = words_in(caption)
    endings = {word[start:] for word in words for start in range(len(word) - 3)}  # "liposarcoma" names a sarcoma
    has_the_name = endings.union(words).issuperset(words_in(subtype))
    if has_the_name and rule is None:
        return caption
    return f"{as_sentence(subtype)} {caption}"
