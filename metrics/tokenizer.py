"""Penn Treebank tokens as pycocoevalcap gives them (lower case, punctuation dropped), without Java.

>>> tokenize("The zebra's N/C ratio (medium-sized) can't be $3.50!")
"the zebra 's n/c ratio -lrb- medium-sized -rrb- ca n't be $ 3.50"

At each position every rule is tried. The longest match wins, and the first rule on ties. A rule's group 1, where it
has one, is the token; what the rule matches after that is context, which counts towards the length and is read again.
"""

import re

LOOKAHEAD = 256  # characters that a rule may see, which keeps the time linear

LETTER = r"(?:[^\W\d_²³¹¼-¾\u2070-\u209f\u2150-\u2182\u2460-\u24ff]|[\u0300-\u036f\u0900-\u0903\u093c-\u094f])"
ALNUM = rf"(?:{LETTER}|\d)"
WORD = rf"{LETTER}{ALNUM}*(?:[.!?]{LETTER}{ALNUM}*)*"
PIECE = rf"(?:[dDoOlL]['’‘`]{ALNUM})?{ALNUM}+"
COMPOUND = rf"{PIECE}(?:[-_‐‑]{PIECE})*"
INITIALS = r"[A-Za-z](?:\.[A-Za-z])+"
HYPHENATED = rf"[A-Za-z0-9][A-Za-z0-9.,]*+(?:-(?:{INITIALS}\.|[A-Za-z0-9]+))+"
SLASHED = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
CLITIC = r"['’](?i:[msd]|re|ve|ll)"
LINK = r"""[^\s"<>|(){}]"""

# Abbreviations keep their dot. Those that are also common words do so only with a capital.
MAY_END_A_SENTENCE = (
    "(?i:jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|wed|thu|thurs|fri|ala|ariz|calif|colo|conn|ct|dak|fla"
    "|ga|ind|kans?|ky|md|mich|minn|mo|mont|neb|nev|okla|penn|tenn|va|vt|wisc?|wyo|inc|cos?|corp|pp?t[ye]s?|ltd|plc|rt"
    r"|bancorp|bhd|assn|univ|intl|sys|tel|est|ext|sq|jr|sr|bros|(?:ed|ph)\.d|blvd|rd|esq|etc|al|seq|bldg)"
    "|(?=[A-Z])(?i:az|ark|del|ill|la|mass|miss|ore|pa|tex|wash)"
)
TITLES = (
    "(?i:mrs?|ms|drs?|profs?|sens?|reps?|attys?|lt|col|gen|messrs|govs?|adm|rev|maj|sgt|cpl|pvt|capt|ste?|ave|pres"
    "|lieut|hon|brig|co?mdr|pfc|spc|supts?|det|mt|ft|adj|adv|asst|assoc|ens|insp|mlle|mme|msgr|sfc|vs|alex|wm|jos|cie"
    r"|cf|treas|invt|elec|natl|m[ft]g|dept|ph|[a-z](?:\.[a-z])*)"
)
SENTENCE_OPENERS = (
    "a|about|according|additionally|after|an|as|at|but|earlier|he|her|here|however|if|in|it|last|many|more|mr\\.|ms\\."
    "|now|once|one|other|our|she|since|so|some|such|that|the|their|then|there|these|they|this|we|what|when|while|yet|you"
)

RULES = [
    re.compile(rule)
    for rule in (
        r"</?[A-Za-z][\w:.-]*+(?: +[A-Za-z][\w:.-]*+(?:=(?:\"[^\"]*\"|'[^']*'))?)* */?>",  # <unk>
        rf"({WORD}){CLITIC}",  # zebra|'s
        r"([A-Za-z]*[A-MO-Za-mo-z])[nN]['’‘`][tT]",  # ca|n't
        WORD,  # window.next
        r"['’](?i:n['’]?|em|[2-9]0s|till?|cause)|(?i:[ldj]|dunkin|somethin|ol)['’]",
        rf"[A-HJ-XZn]['’‘`]{LETTER}{{2,}}|{LETTER}+[aeiouyAEIOUY]['’‘`][aeiouA-Z]{LETTER}*",  # M'Bala, ma'am
        r"(?i:cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l)",
        rf"([yY]['’]){LETTER}",
        r"('[tT])(?i:is|was)",
        rf"(?i:https?://){LINK}+(?![.!?,-]){LINK}",
        rf"(?:www\.(?:[\w-]+\.)+[A-Za-z]{{2,4}}|(?:[a-z]+\.)+(?:com|net|org|edu))(?:/{LINK}+(?![.!?,-]){LINK})?",
        rf"[A-Za-z0-9]{LINK}{{0,64}}@(?:(?!\.){LINK})+(?:\.(?:(?!\.){LINK})+)*",
        rf"@[A-Za-z_][A-Za-z_0-9]*|#{LETTER}+",
        rf"({CLITIC})[^A-Za-z]",
        r"([nN]['’‘`][tT])[^A-Za-z]",
        r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",  # 2:10, 30.5
        r"[⁺⁻]?[⁰¹²³⁴-⁹]+|[₊₋]?[₀-₉]+",
        r"(?:\d{1,4}[- \xa0])?\d{1,4}[/⁄]\d{1,4}",  # 1 1/2
        r"(?i:-[lr][rcs]b-|c\+\+|[cf]#|pro-|anti-|&(?:lt|gt|amp|quot|nbsp|apos);)|[A-Z]*\$",
        rf"{SLASHED}(?:\\?/{SLASHED}){{1,2}}",  # n/c
        rf"([A-Za-z])\.\s+(?=[A-Z])(?i:{SENTENCE_OPENERS})\s",  # vitamin C|. The
        rf"((?:{MAY_END_A_SENTENCE})\.)(?s:..)",
        rf"{TITLES}\.",
        r"((?i:ca|figs?|prop|nos?|art|pp|op)\.)\s?\d",  # no. 5
        rf"((?:{WORD})\.)[,;:]",
        rf"((?:{COMPOUND})\.)[,;:]",
        r"(?:\(\d{2,3}\)[ \xa0]?|\+{0,2}(?:\d{2,4}[- \xa0])?\d{2,4}[- \xa0])\d{3,4}[- \xa0]?\d{3,5}",  # telephones
        r"(['’]\d\d)\s",  # '99
        HYPHENATED,  # 3.5-inch
        COMPOUND,  # medium-sized, o'clock
        r"[A-Z]+(?:[+&][A-Z]+)+",  # H&E
        r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]",  # smileys
        r"('(?=[A-Za-z]\S))..",  # an opening quote
        CLITIC,
        r"\.{3,}|[?!]+|-+|\*+|_+|#+|@+|<<|>>|''|[`‘’“”«»]{1,2}|(?s:.)",
    )
]
# Most of a caption is bare words and lone stops, which need no rule.
PLAIN = re.compile(r"(?:[A-Za-z]++,? |[.,] |\s)*+")
UNKNOWN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202f\u2060-\u206f\u20a1-\u20a3\u20a5-\u20ab\u20ad-\u20cf"
    "\ud800-\uf8ff\ufe00-\ufe0f\ufeff\ufff0-\U0010ffff]"
)
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
INSIDE_A_TOKEN = str.maketrans({"(": "-lrb-", ")": "-rrb-", " ": "\xa0"})
RESPELLED = (
    BRACKETS
    | {"£": "#", "€": "$", "¤": "$", "¢": "cents", "&amp;": "&", "&lt;": "<", "&gt;": ">"}
    | {"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"}
    | {clitic.replace("'", mark): clitic for clitic in ("'s", "'m", "'d", "'re", "'ve", "'ll", "n't") for mark in "’‘`"}
    | {word.replace(" ", ""): word for word in ("can not", "gon na", "wan na", "got ta", "lem me", "gim me")}
)
DROPPED = re.compile(r"""[?!,:;"–—―‒…‐‑‹›]|\.+|-{1,4}|&(?:quot|nbsp|apos);|['`‘’“”«»]+""")


def tokenize(text: str) -> str:
    """The tokens of one caption, joined by spaces."""
    text = UNKNOWN.sub(" ", text.replace("\xad", "")) + "  "  # room for the rules' context
    tokens: list[str] = []
    at = 0
    while at < len(text):
        if (plain := PLAIN.match(text, at)) and plain[0]:
            tokens += plain[0].lower().replace(",", " ").replace(".", " ").split()
            at = plain.end()
            continue
        best = max(filter(None, [rule.match(text, at, at + LOOKAHEAD) for rule in RULES]), key=re.Match.end)
        token = best[best.re.groups]
        at += len(token)
        token = token.lower()
        if not DROPPED.fullmatch(token):
            tokens.append(token.translate(INSIDE_A_TOKEN))
    return " ".join([RESPELLED.get(token, token) for token in tokens])
