"""Penn Treebank tokens as pycocoevalcap gives them (lower case, punctuation dropped), without Java.

>>> tokenize("The zebra's N/C ratio (medium-sized) can't be $3.50!")
"the zebra 's n/c ratio -lrb- medium-sized -rrb- ca n't be $ 3.50"

At each position every rule is tried. The longest match wins, and the first rule on ties. A rule's group 1, where it
has one, is the token; what the rule matches after that is context, which counts towards the length and is read again.
"""

import re
from functools import lru_cache

LOOKAHEAD = 256  # characters that a rule may see, which keeps the time linear
REMEMBERED = 4096  # texts whose tokens are kept, since a run reads the same references for each system and epoch

# Parts of the rules. A letter is any script's, or a combining mark, but no superscript, fraction or circled number.
LETTER = r"(?:[^\W\d_²³¹¼-¾\u2070-\u209f\u2150-\u2182\u2460-\u24ff]|[\u0300-\u036f\u0900-\u0903\u093c-\u094f])"
ALNUM = rf"(?:{LETTER}|\d)"
WORD = rf"{LETTER}{ALNUM}*(?:[.!?]{LETTER}{ALNUM}*)*"  # dog, window.next
PIECE = rf"(?:[dDoOlL]['’‘`]{ALNUM})?{ALNUM}+"  # o'clock, 5x5
COMPOUND = rf"{PIECE}(?:[-_‐‑]{PIECE})*"  # medium-sized
INITIALS = r"[A-Za-z](?:\.[A-Za-z])+"  # U.S.A
HYPHENATED = rf"[A-Za-z0-9][A-Za-z0-9.,]*+(?:-(?:{INITIALS}\.|[A-Za-z0-9]+))+"  # 3.5-inch
SLASHED = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"  # one side of and/or
CLITIC = r"['’](?i:[msd]|re|ve|ll)"  # 's, 're
LINK = r"""[^\s"<>|(){}]"""  # one character of a web or email address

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
# Before one of these words, a single letter's dot ends a sentence and is not part of an initial.
SENTENCE_OPENERS = (
    "a|about|according|additionally|after|an|as|at|but|earlier|he|her|here|however|if|in|it|last|many|more|mr\\.|ms\\."
    "|now|once|one|other|our|she|since|so|some|such|that|the|their|then|there|these|they|this|we|what|when|while|yet|you"
)

# In the examples, | marks where the token ends and its context starts.
RULES = [
    re.compile(rule)
    for rule in (
        r"</?[A-Za-z][\w:.-]*+(?: +[A-Za-z][\w:.-]*+(?:=(?:\"[^\"]*\"|'[^']*'))?)* */?>",  # <unk>
        rf"({WORD}){CLITIC}",  # zebra|'s
        r"([A-Za-z]*[A-MO-Za-mo-z])[nN]['’‘`][tT]",  # ca|n't
        WORD,  # window.next
        r"['’](?i:n['’]?|em|[2-9]0s|till?|cause)|(?i:[ldj]|dunkin|somethin|ol)['’]",  # 'n', 'em, ol'
        rf"[A-HJ-XZn]['’‘`]{LETTER}{{2,}}|{LETTER}+[aeiouyAEIOUY]['’‘`][aeiouA-Z]{LETTER}*",  # M'Bala, ma'am
        r"(?i:cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l)",  # c'mon
        rf"([yY]['’]){LETTER}",  # y'|all
        r"('[tT])(?i:is|was)",  # 't|is
        rf"(?i:https?://){LINK}+(?![.!?,-]){LINK}",  # web addresses
        rf"(?:www\.(?:[\w-]+\.)+[A-Za-z]{{2,4}}|(?:[a-z]+\.)+(?:com|net|org|edu))(?:/{LINK}+(?![.!?,-]){LINK})?",
        rf"[A-Za-z0-9]{LINK}{{0,64}}@(?:(?!\.){LINK})+(?:\.(?:(?!\.){LINK})+)*",  # email addresses
        rf"@[A-Za-z_][A-Za-z_0-9]*|#{LETTER}+",  # @name, #tag
        rf"({CLITIC})[^A-Za-z]",  # 's, after its word
        r"([nN]['’‘`][tT])[^A-Za-z]",  # n't, after its word
        r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",  # dates
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",  # 2:10, 30.5
        r"[⁺⁻]?[⁰¹²³⁴-⁹]+|[₊₋]?[₀-₉]+",  # superscripts and subscripts
        r"(?:\d{1,4}[- \xa0])?\d{1,4}[/⁄]\d{1,4}",  # 1 1/2
        r"(?i:-[lr][rcs]b-|c\+\+|[cf]#|pro-|anti-|&(?:lt|gt|amp|quot|nbsp|apos);)|[A-Z]*\$",  # C++, anti-, &amp;, US$
        rf"{SLASHED}(?:\\?/{SLASHED}){{1,2}}",  # n/c
        rf"([A-Za-z])\.\s+(?=[A-Z])(?i:{SENTENCE_OPENERS})\s",  # vitamin C|. The
        rf"((?:{MAY_END_A_SENTENCE})\.)(?s:..)",  # etc.
        rf"{TITLES}\.",  # Dr.
        r"((?i:ca|figs?|prop|nos?|art|pp|op)\.)\s?\d",  # no. 5
        rf"((?:{WORD})\.)[,;:]",  # a dot before a comma stays on its word
        rf"((?:{COMPOUND})\.)[,;:]",
        r"(?:\(\d{2,3}\)[ \xa0]?|\+{0,2}(?:\d{2,4}[- \xa0])?\d{2,4}[- \xa0])\d{3,4}[- \xa0]?\d{3,5}",  # telephones
        r"(['’]\d\d)\s",  # '99
        HYPHENATED,  # 3.5-inch
        COMPOUND,  # medium-sized, o'clock
        r"[A-Z]+(?:[+&][A-Z]+)+",  # H&E
        r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]",  # smileys
        r"('(?=[A-Za-z]\S))..",  # an opening quote
        CLITIC,  # 's, whatever follows
        r"\.{3,}|[?!]+|-+|\*+|_+|#+|@+|<<|>>|''|[`‘’“”«»]{1,2}|(?s:.)",  # runs of punctuation, or any one character
    )
]

# Most of a caption is bare words and lone stops, which need no rule.
PLAIN = re.compile(r"(?:[A-Za-z]++,? |[.,] |\s)*+")

SOFT_HYPHEN = "\xad"
# Characters that count as spaces: control and formatting codes, rare currency signs, private use and emoji.
UNKNOWN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202f\u2060-\u206f\u20a1-\u20a3\u20a5-\u20ab\u20ad-\u20cf"
    "\ud800-\uf8ff\ufe00-\ufe0f\ufeff\ufff0-\U0010ffff]"
)

# The Treebank's spellings, and the words that it splits in two.
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
INSIDE_A_TOKEN = str.maketrans({"(": "-lrb-", ")": "-rrb-", " ": "\xa0"})
SYMBOLS = {"£": "#", "€": "$", "¤": "$", "¢": "cents", "&amp;": "&", "&lt;": "<", "&gt;": ">"}
FRACTIONS = {"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"}
TWO_WORDS = {words.replace(" ", ""): words for words in ("can not", "gon na", "wan na", "got ta", "lem me", "gim me")}


# Each clitic with a curly apostrophe or a backtick -> the same with a straight apostrophe.
CURLY_CLITICS = {
    clitic.replace("'", mark): clitic for clitic in ("'s", "'m", "'d", "'re", "'ve", "'ll", "n't") for mark in "’‘`"
}


RESPELLED = BRACKETS | SYMBOLS | FRACTIONS | CURLY_CLITICS | TWO_WORDS

# The punctuation that pycocoevalcap removes.
DROPPED = re.compile(r"""[?!,:;"–—―‒…‐‑‹›]|\.+|-{1,4}|&(?:quot|nbsp|apos);|['`‘’“”«»]+""")


def longest_match(text: str, at: int) -> str:
    """The token that starts at text[at], by the rule that matches the most characters."""
    attempts = [rule.match(text, at, at + LOOKAHEAD) for rule in RULES]
    matches = [match for match in attempts if match]  # never empty: the last rule matches any character
    best = max(matches, key=re.Match.end)
    return best[1] if best.re.groups else best[0]


@lru_cache(maxsize=REMEMBERED)
def tokenize(text: str) -> str:
    """The tokens of one caption, joined by spaces."""
    text = text.replace(SOFT_HYPHEN, "")
    text = UNKNOWN.sub(" ", text)
    text += "  "  # room for the rules' context

    tokens: list[str] = []
    at = 0
    while at < len(text):
        # Take a whole stretch of plain words at once.
        plain = PLAIN.match(text, at)
        if plain and plain[0]:
            tokens += plain[0].lower().replace(",", " ").replace(".", " ").split()
            at = plain.end()
            continue

        # Anything else needs the rules.
        token = longest_match(text, at)
        at += len(token)
        token = token.lower()
        if not DROPPED.fullmatch(token):
            tokens.append(token.translate(INSIDE_A_TOKEN))
    return " ".join([RESPELLED.get(token, token) for token in tokens])
