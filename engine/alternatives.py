"""A slide's --n-best captions. A beam's differ only in wording, so these come from its votes or its diagnoses."""

from plaincap.data.words import as_sentence
from plaincap.nets.checkpoint import Checkpoint

from .readings import Reading
from .records import Alternative
from .wording import caption_of


def alternatives(checkpoint: Checkpoint, reading: Reading) -> list[Alternative]:
    """Best first, beginning with the slide's own caption."""
    ballot = reading.ballot

    # A model that votes: each caption that got a vote, with its share of them.
    if reading.survey is None:
        votes = ballot.captions
        return [
            Alternative(caption=caption_of(checkpoint, tokens, None), score=round(share, 4)) for tokens, share in votes
        ]

    # One that reads every patch: a caption for each diagnosis, with its probability.
    assert ballot.logits is not None
    temperature = checkpoint.doubt["temperature"] if checkpoint.doubt else 1.0
    probabilities = (ballot.logits.float() / temperature).softmax(0)
    written = dict(zip(reading.survey.diagnoses, ballot.captions, strict=True))  # for its own and for its rivals
    found = []
    for diagnosis in probabilities.argsort(descending=True, stable=True).tolist():
        subtype = checkpoint.subtypes[diagnosis] if checkpoint.subtypes else None
        if diagnosis in written:
            caption = caption_of(checkpoint, written[diagnosis].tokens, subtype)
        elif subtype:
            caption = as_sentence(subtype)
        else:  # it was neither written nor has a name
            continue
        found.append(Alternative(caption=caption, score=round(float(probabilities[diagnosis]), 4)))
    return found
