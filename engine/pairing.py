"""score.py's two files as items to score: each prediction with its reference, by training's rule for ids."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from plaincap.data.discovery.ids import Closeness, Ids, Match
from plaincap.data.errors import InputError
from plaincap.data.images import is_image
from plaincap.data.tables.cells import Columns, examples, fold, quiet
from plaincap.data.tables.predictions import SavedResult, read_results
from plaincap.data.tables.table import Row, case_row, cases_of
from plaincap.metrics.clinical import Prediction
from plaincap.metrics.scores import count_groups, group_numbers

from .console import notice
from .infer.output import refuse_unfinished
from .scoring import Item, unit_of

MISSING = SavedResult(None, "error")  # stands in for a prediction that the file lacks


class PairedResults(NamedTuple):
    """One file of predictions, matched to the references."""

    results: dict[str, SavedResult]  # those to score, by reference id
    amiss: bool  # whether a prediction failed, is missing or has no reference, which makes the exit code 1


def some(ids: Sequence[str]) -> str:
    """How many ids there are, with the first few."""
    return f"{len(ids)} ({examples(ids)})"


def by_case(references: dict[str, Row], predictions: Path, columns: Columns | None = None) -> dict[str, Row]:
    """The references with the rows of each case as one, as in training, unless the predictions are of single slides."""
    # In a table with no texts a patient serves as the case, as for caption.py --cases.
    rows = [row if row.text else replace(row, case=row.case or row.patient) for row in references.values()]
    bag_of = cases_of(rows, quiet)
    case_names = set(bag_of.values()) - references.keys()
    if not case_names or case_names.isdisjoint(read_results(predictions, columns=columns)):
        return references

    members = defaultdict(list)
    for key, reference in references.items():
        members[bag_of.get(key, key)].append(reference)
    merged = {}
    for name, own in members.items():
        slides = [row.id for row in own if row.id != name]
        merged[name] = replace(case_row(own[0].id, own), aliases=(*own[0].aliases, *slides))
    return merged


def match_names(names: Collection[str], references: Mapping[str, Row]) -> dict[str, Match]:
    """A prediction's name -> its reference, for those that have one. A reference takes only its closest names."""
    # Another name for a reference counts as its id, such as a COCO photo's file name, unless several share it.
    owners = defaultdict(list)
    for key, reference in references.items():
        for alias in reference.aliases:
            owners[alias].append(key)
    key_of = {alias: keys[0] for alias, keys in owners.items() if len(keys) == 1} | {key: key for key in references}

    matches = {name: Match(key_of[name], Closeness.EXACT) for name in names if name in key_of}
    others = [name for name in names if name not in matches]
    ids = Ids(key_of if others else ())
    for name in others:
        if is_image(name) and Path(name).stem in ids:  # a table may leave out a photo's suffix
            match = ids.same(Path(name).stem)
        elif is_image(name):  # dog_2.jpg is no part of dog.jpg
            match = ids.same(name)
        else:
            match = ids.match(name)
        if match:
            matches[name] = match._replace(id=key_of[match.id])

    best: dict[str, Closeness] = {}
    for match in matches.values():
        best[match.id] = min(match.closeness, best.get(match.id, match.closeness))
    return {name: match for name, match in matches.items() if match.closeness == best[match.id]}


def _one_each(predictions: dict[str, SavedResult], matches: dict[str, Match], path: Path) -> dict[str, SavedResult]:
    """Reference id -> its result."""
    first_name: dict[str, str] = {}
    for name, match in matches.items():
        first = first_name.setdefault(match.id, name)
        earlier, result = predictions[first], predictions[name]
        if earlier.caption == result.caption and earlier.subtype == result.subtype:
            continue
        if match.closeness == Closeness.PART:  # no slide's caption is the case's, and a report must not count twice
            raise InputError(
                f"{path}: {first} and {name} are slides of {match.id}, which has one report, with two answers; "
                "caption each case as a whole, with caption.py --cases TABLE"
            )
        raise InputError(f"{path}: {name} is a second, different prediction for {match.id}; keep one")
    return {key: predictions[name] for key, name in first_name.items()}


def pair_results(
    path: Path, references: dict[str, Row], split: str | None, columns: Columns | None = None
) -> PairedResults:
    """Read the predictions and match them to the references. Says on stderr what does not pair up."""
    predictions = read_results(path, notice, columns)
    refuse_unfinished(path, predictions)
    matches = match_names(predictions, references)
    paired = _one_each(predictions, matches, path)
    unknown = [name for name in predictions if name not in matches]

    wanted = [key for key, reference in references.items() if split is None or reference.split == split]
    if paired.keys().isdisjoint(wanted):
        which = f"{split} references" if split else "references"
        raise InputError(
            f"{path}: no id is among the {which}: its ids look like {next(iter(predictions))!r} "
            f"and theirs like {wanted[0]!r}; name the references that these belong to"
        )

    # A failure must not raise the score, so it counts as empty and wrong, as does a gap in the split asked for.
    scored = wanted if split else [key for key in wanted if key in paired]
    results = {key: paired.get(key, MISSING) for key in scored}
    failed = [key for key, result in results.items() if result.caption is None]

    def report(what: str, ids: list[str]) -> None:
        if ids:
            notice(f"{path}: {what}: {some(ids)}")

    def matched(closeness: Closeness) -> list[str]:
        return [f"{name} with {match.id}" for name, match in matches.items() if match.closeness == closeness]

    report("paired with an id that is spelled otherwise", matched(Closeness.SPELLING))
    report("paired with the id that they begin with, which counts once", matched(Closeness.PART))
    report("predictions with no reference, left out", unknown)
    report("failed or missing, scored as empty captions", [key for key in failed if references[key].captions])
    report("failed or missing", [key for key in failed if not references[key].captions])
    if split:
        report(f"predictions outside the {split} split, left out", sorted(paired.keys() - set(wanted)))
    else:
        report("references with no prediction, left out", [key for key in wanted if key not in paired])
        trained_on = [key for key in scored if references[key].split == "train" and not results[key].cross_validated]
        report("scored, but in the training split", trained_on)
    return PairedResults(results, amiss=bool(unknown or failed))


def labelled_ids(results: Mapping[str, SavedResult], references: Mapping[str, Row], path: Path) -> list[str]:
    """The slides whose diagnosis is scored: none unless both sides have subtypes. `path` is the results' file."""
    labelled = [key for key in results if references[key].subtype]
    if not any(results[key].subtype for key in labelled):
        textless = [key for key in labelled if not references[key].captions]
        if textless:
            notice(f"{path}: it has no subtypes, so the slides that have no text are left out: {some(textless)}")
        return []

    unlabelled = [key for key in results if not references[key].subtype]
    if unlabelled:
        notice(f"slides with no true subtype, left out of the clinical figures: {some(unlabelled)}")
    return labelled


def items_of(results: Mapping[str, SavedResult], references: Mapping[str, Row], path: Path) -> list[Item]:
    """One for each of these references. `path` is the results' file."""
    spellings = {fold(row.subtype): row.subtype for row in references.values() if row.subtype}
    respelled = set()

    def spell(subtype: str) -> str:
        """As the references do, where the two differ only in case or spacing."""
        usual = spellings.setdefault(fold(subtype), subtype)
        if usual != subtype:
            respelled.add(f"{subtype!r} as {usual!r}")
        return usual

    items = []
    for key, reference in references.items():
        result = results[key]
        probabilities: dict[str, float] = {}
        if result.subtype and result.probabilities:
            for subtype, probability in result.probabilities.items():
                name = spell(subtype)  # a model that has two spellings of one subtype shares its probability
                probabilities[name] = min(probabilities.get(name, 0.0) + probability, 1.0)
        prediction = Prediction(result.subtype and spell(result.subtype), probabilities or None, result.status)
        row = replace(reference, id=key, text=" ".join(reference.captions))
        items.append(Item(row, reference.captions, result.lines, prediction, unit_of(reference)))

    if respelled:
        notice(f"{path}: subtypes that are spelled otherwise are read alike: {examples(sorted(respelled))}")
    return items


def resampled_by(references: Sequence[Row], group: str | None) -> str | None:
    """In words, the columns that keep these items together in the bootstrap. None if each is drawn alone.

    `group` is the name of the column that filled each reference's `group`.
    """
    units = [unit_of(reference) for reference in references]
    if count_groups(group_numbers(units, len(units))) == len(units):
        return None
    used = {unit.split()[0] for unit in units if unit}  # a unit is its kind, then its name
    names = {"group": group, "patient": "patient", "case": "case"}
    return ", else ".join(str(name) for kind, name in names.items() if kind in used)


def resampling_notice(references: Sequence[Row], group: str | None) -> str:
    """What the intervals and comparisons of these items draw."""
    units = [unit_of(reference) for reference in references]
    if columns := resampled_by(references, group):
        groups = count_groups(group_numbers(units, len(units)))
        return f"the bootstrap resamples the {len(units)} items by {columns}, in {groups} groups"
    if len(units) > 1 and len(set(units)) == 1 and units[0]:
        return f"the bootstrap resamples single items, and holds only for the {units[0]} that all of them share"
    return "the bootstrap resamples single items"
