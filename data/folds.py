"""Cross-validation: splits in which each row is tested once, stratified by subtype, with groups kept whole."""

from collections.abc import Callable, Sequence

from .balance import Part
from .errors import InputError
from .split import Row, as_table, balanced, deal, note_untrained, rows_of, shuffled_groups


def fold_splits(rows: Sequence[Row], folds: int, seed: int, notice: Callable[[str], None]) -> list[dict[str, str]]:
    """For each fold, id -> train, val or test. They depend on the seed and the rows' content, not on their order."""
    table = as_table(rows)
    groups = shuffled_groups(table, seed)
    if folds < 2:
        raise InputError(f"--folds {folds} leaves nothing to train on; give 2 or more")
    if len(groups) < folds:
        raise InputError(
            f"--folds {folds} needs a group, patient, case or slide to test in each fold, but the table has only "
            f"{len(groups)} that can be kept apart; lower --folds, or give --group a column with more values"
        )
    if any(row.split for row in table):
        notice("the table's split column is ignored, since cross-validation tests every slide once")

    splits = []
    folds_with: dict[str, list[str]] = {}  # a notice -> the folds that gave it
    for fold, tested in enumerate(balanced(groups, [Part(share=1)] * folds)):
        # The rest is dealt 7:1 to training and validation, and shuffled anew so that the folds validate on other rows.
        notices: list[str] = []
        part_of = {row.id: "test" for row in rows_of(tested)}
        rest = [row for row in table if row.id not in part_of]
        part_of |= deal(shuffled_groups(rest, seed + fold), ["train", "val"], notices.append)
        note_untrained(table, part_of, notices.append)

        splits.append({row.id: part_of[row.id] for row in table})
        for text in notices:
            folds_with.setdefault(text, []).append(str(fold + 1))

    for text, numbers in folds_with.items():
        notice(f"fold {', '.join(numbers)}: {text}")
    return splits
