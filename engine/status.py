"""Whether a caption is `ok`: only if nothing speaks against it. Here is all that can, for slides and for photos."""

from collections.abc import Sequence
from dataclasses import replace

from plaincap.data.bags import Bag
from plaincap.data.sampling import Sample
from plaincap.data.tiling import SLIGHT_LOSS
from plaincap.data.words import looks_like_an_identifier
from plaincap.metrics.loops import loops
from plaincap.nets.checkpoint import Checkpoint
from plaincap.nets.doubt import NOTHING_IS_OK, Doubt, beats_guessing
from plaincap.nets.layers import END

from .console import notice
from .records import Result
from .texts import REPORTS

NAMED_UNREADABLE = 5  # a result names this many unreadable files, and counts the rest
NEVER_OK = "every caption will be uncertain"
NOT_CALIBRATED = "the model's doubt is not calibrated; repeat its training command to finish the run"
INVENTED_DETAILS = "this model imitates full reports: sizes, counts, sides and other details are not read off the slide"
IDENTIFIER = "the caption has a date or a record number, which can only be another patient's"


def with_status(result: Result, reasons: Sequence[str], notes: Sequence[str] = ()) -> Result:
    """The one place where a caption gets its status. `notes` name files and flags, and say nothing against it."""
    return replace(result, status="uncertain" if reasons else "ok", warnings=[*reasons, *notes])


def is_proven(right: Sequence[float], chance: float, otherwise: str) -> bool:
    """Whether these held-out patients are right more often than a blind guess, with its `chance`. It says if not."""
    if beats_guessing(right, chance):
        return True
    shown = f"{sum(right):.0f} of {len(right)} held-out cases are right, where a blind guess gets {chance:.0%}"
    notice(f"{otherwise}: {shown if right else 'no case is held out'}, which proves too little")
    return False


def require_proof(doubt: Doubt, right: Sequence[float], chance: float) -> None:
    """Let nothing be ok unless the model `is_proven`."""
    if not is_proven(right, chance, NEVER_OK):
        doubt.threshold = NOTHING_IS_OK
    elif doubt.threshold > 1:
        notice(f"{NEVER_OK}: too few held-out ones are true, however sure the model is of them")


def refuse_blank(bag: Bag, drawn: Sample) -> None:
    if drawn.blank:
        where = bag.file_of(0) or "its first patch"
        raise ValueError(f"{bag.id}: {where} and every other patch drawn is blank; give tissue")


def faults_of(caption: str, tokens: Sequence[int], length: int) -> list[str]:
    """Reasons to doubt a caption whatever the image. `length` is the search's limit, which includes the end token."""
    faults = []
    if not any(character.isalnum() for character in caption):
        faults.append("the caption has no words")
    if loops(caption):
        faults.append("the caption repeats itself")
    if sum(token > END for token in tokens) >= length:
        faults.append("the caption was cut off at the length limit")
    return faults


def unseen_details(checkpoint: Checkpoint, caption: str) -> list[str]:
    """Reasons to think that a slide's caption states what no slide shows."""
    found = []
    if checkpoint.about.get("text") == REPORTS:
        found.append(INVENTED_DETAILS)
    if looks_like_an_identifier(caption):
        found.append(IDENTIFIER)
    return found


def unread_tissue(drawn: Sample) -> list[str]:
    """The reason, if the model saw too little of a bag to rule out a lesion in the rest."""
    seen = len(drawn.used)
    if drawn.total - seen <= SLIGHT_LOSS * drawn.total:
        return []
    if len(drawn.unreadable) > SLIGHT_LOSS * drawn.total or seen + len(drawn.unreadable) == drawn.total:
        return [f"only {seen} of {drawn.total} patches were read, as {len(drawn.unreadable)} are unreadable"]
    return [
        f"the votes saw {seen} of {drawn.total} patches and can miss a lesion; "
        "give more --votes, or train with --preset whole, which reads them all"
    ]


def unreadable_files(drawn: Sample) -> list[str]:
    """Notes that name them."""
    causes = list(dict.fromkeys(drawn.unreadable))  # a tile that is cut up fails once for each of its patches
    notes = [f"left out {why}" for why in causes[:NAMED_UNREADABLE]]
    if len(causes) > NAMED_UNREADABLE:
        notes.append(f"left out {len(causes) - NAMED_UNREADABLE} more unreadable patches")
    return notes
