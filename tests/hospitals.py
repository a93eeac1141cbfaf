"""Made-up reports, as a hospital might export them."""

import random

from data.tables.table import Row

ENGLISH = {
    "form": (
        "Accession S{n}-{m}. Patient: {name}. Received 0{d}/1{d}/2021. Clinical history: {extra}. "
        "Gross description: the specimen is received in formalin in a container that is labelled with the name, and "
        "consists of {d} fragments of soft tan tissue measuring {d}.{d} x 0.{d} cm, all submitted in one cassette. "
        "Microscopy: {seen}. Diagnosis: {diagnosis} measuring {d} mm. {more}Signed out by the attending pathologist."
    ),
    "extra": ["bleeding", "screening", "weight loss"],
    "kinds": {
        "Polyp": ("the crypts are long and keep their outline", "hyperplastic polyp", "No evidence of carcinoma. "),
        "Carcinoma": ("fused glands invade a fibrous stroma", "invasive carcinoma", ""),
        "Adenoma": ("crowded tubules have pencil shaped nuclei", "tubular adenoma", "Negative for carcinoma. "),
    },
}
GERMAN = {
    "form": (
        "Eingangsnummer E{n}/{m}. Patient: {name}. Eingang am 0{d}.1{d}.2021. Klinische Angaben: {extra}. "
        "Makroskopie: das Material wurde in Formalin in einem mit dem Namen beschrifteten Gefäß übersandt und besteht "
        "aus {d} weichen braunen Gewebestücken von {d},{d} x 0,{d} cm, die vollständig in einer Kapsel eingebettet "
        "wurden. Mikroskopie: {seen}. Diagnose: {diagnosis} von {d} mm. {more}Freigegeben durch den Facharzt."
    ),
    "extra": ["Blutung", "Vorsorge", "Gewichtsverlust"],
    "kinds": {
        "Polyp": ("die Krypten sind lang und regelmäßig", "hyperplastischer Polyp", "Kein Anhalt für ein Karzinom. "),
        "Karzinom": ("verschmolzene Drüsen infiltrieren das Stroma", "invasives Adenokarzinom", ""),
        "Adenom": ("dichte Schläuche mit stiftförmigen Kernen", "tubuläres Adenom", "Kein Karzinom. "),
    },
}


def surname(number):
    return "Mc" + "".join("bcdfghklmn"[int(digit)] + "a" for digit in str(number))


def hospital(language, count=90):
    """Made-up reports on one form, each with a name and a record number of its own."""
    rng = random.Random(0)
    rows = []
    for i in range(count):
        subtype = list(language["kinds"])[i % 3]
        seen, diagnosis, more = language["kinds"][subtype]
        fields = {"n": 20 + i % 3, "m": 40000 + i, "d": rng.randint(1, 2), "name": surname(i)}
        text = language["form"].format(
            seen=seen, diagnosis=diagnosis, more=more, extra=rng.choice(language["extra"]), **fields
        )
        rows.append(Row(f"s{i:02}", text, subtype))
    return rows
