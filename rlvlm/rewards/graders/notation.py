"""Gives numbers, symbols and units one spelling each, so that answers can be compared whole."""

import re
import unicodedata

from num2words import num2words

FUNCTIONS = "sqrt|(?:arc)?(?:sin|cos|tan)|cot|log|ln|exp"
_WORDS = {num2words(n): n for n in reversed(range(100))}  # "sixty-one" is tried before "sixty".
_EXPONENTS = {"hundred": "e2", "thousand": "e3", "million": "e6", "billion": "e9"}
_GROUPED = r"(?<![\d,.(\[])[1-9]\d{0,2}(?:,\d{3})++(?![\d)\]]|,\d|\\\})"
_PRONOUN_ONE = r"(?i)\b(?:(?:the|a|each|pick)(?: \w+)? one|one(?= (?:of|is|moment|can|could)))\b"
_UNITS = (  # Each unit's symbol, and then its other names.
    "%|per ?cent;°|degrees?|deg|度;rad|radians?;mm|millimet(?:er|re)s?;cm|centimet(?:er|re)s?|厘米;"
    "km|kilomet(?:er|re)s?;m|met(?:er|re)s?|米;inch|inches|in(?= ?(?:[.,^]|$));ft|foot|feet;"
    "mi|miles?;kg|kilograms?;g|grams?;ml|mL|millilit(?:er|re)s?;L|lit(?:er|re)s?;s|secs?|seconds?;"
    r"min|mins|minutes?;h|hrs?|hours?;days|day;lb|lbs|pounds?|£;dollars|dollar|\$;euros|euro|€;"
    r"am|(?<= )AM|a\.m\.?;pm|(?<= )PM|p\.m\.?"  # In "2AM", AM is a segment.
)
_COMMANDS = {"∞": "infty", "∪": "cup", "±": "pm", "∠": "angle", "√": "sqrt", "≤": "le", "≥": "ge"}
_COMMANDS |= {"≠": "ne", "π": "pi", "α": "alpha", "β": "beta", "θ": "theta", "÷": "div"}
_SYMBOLS = {"lt": "<", "gt": ">", "vert": "|", "lvert": "|", "rvert": "|", "colon": ":", "ast": "*"}
_SYMBOLS |= {"lbrace": r"\{", "rbrace": r"\}"}
_STYLES = r"\w*color\{\w+\}|(?:text|math)(?!color)\w*|[mh]box|operatorname|bm|boldsymbol|underline"
_SPACE = r"(?<!\\)\\[,:; ]|\\(?:(?:thin|med|thick|en)?space|hspace\{[^{}]*\})|~"
# A unit follows a number, but not "(B)". One letter that touches the number is a variable: "2h".
_BEFORE_UNIT = r"(?:(?<=[\d})/])|(?<=\\pi))(?<!\b[A-Z]\))(?![mgshL]\b(?!/[sh])) *+"
_PARENTHESES = r"\(((?:[^()]|\([^()]*\))*+)\)"

_REWRITES: list[tuple] = [
    (r"(?<=\\pi) (?=[mgshL]\b)", r"\\times "),  # The h in 2πh is a variable too.
    # Formatting.
    (r"\\([a-z]+)", lambda match: _SYMBOLS.get(match[1], match[0])),
    *[(rf"(?:\\(?:{_STYLES}) ?\{{|\{{\\(?:rm|bf|it)\b)([^{{}}]*)\}}", r" \1 ")] * 2,  # They nest.
    (rf"(?<=\d)(?:(?:\{{,\}}|, ?\\!)(?: ?\\!)?|{_SPACE}) ?(?=\d{{3}}(?!\d))", ","),
    (r"(?<!\S)\*([\w.]+)\*(?![^.,])", r"\1"),
    (r"(?<=[\d)])\*\*(?=[-(]?\d)", "^"),
    (r"<<[^<>]*>>|(?<!\\)\\[()\[\]]|\*\*|`|\\(?=[%&])", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|(?:display|text)style|rm|bf)(?![a-z])|(?<!\\)\\!", ""),
    (r"""(?<=[\[,]) ?(['"])([^'"]*)\1(?=[,\]])""", r" \2"),  # The quotes in ['Peru', 'Chile'].
    (rf"(?:{_SPACE}|\\q?quad|[^\S\n]|(?<=\\\\)\n|\n(?= ?\\end)|(?<=matrix\}})\n)+", " "),
    (r"(?m)^ ?[*•] |(?<=[(\[{]) | (?=[)\]}!^]|\\\})", ""),
    (r" : |(?<=\d) ?: ?(?=\d++(?! [a-z]))", ":"),
    # Numbers. A comma in brackets separates items. "The red one" counts nothing, like "ones".
    (_GROUPED, lambda match: match[0].replace(",", "")),
    (_PRONOUN_ONE, r"\g<0>s"),
    (r"(?i)(?<=ty) (?=(?:one|two|three|four|five|six|seven|eight|nine)\W*$)", "-"),
    (rf"(?ai)\b({'|'.join(_WORDS)})\b(?:!+(?!\S))?", lambda match: str(_WORDS[match[1].lower()])),
    *((rf"(?i)(?<=\d) {word}\b", exponent) for word, exponent in _EXPONENTS.items()),
    (r"(?i)\b(?:minus|negative) (?=\d)|[−–‐负]|(?<!\S)—(?=\d)", "-"),
    # Only the last number keeps its currency, since other dollar signs may be LaTeX's.
    (r"\\?([$€£])(\d++(?:\.\d++)?+)(?![^$\d]*+[$\d])|\\?\$|[€£](?=\d)", r"\2\1"),
    # Symbols.
    (r"\^ ?\{?\\circ\}?|\\(?:text)?degree", "°"),
    (r"\\[cdt](?=frac)", r"\\"),
    (r"[-=]>|[→⇒]|\\(?:implies|[Rr]ightarrow|to\b|therefore)", " → "),
    (r"[≈∈]|\\(?:approx|in)\b", "="),
    (r"(\\[lgn]e)q(?:slant|q)?", r"\1 "),
    (r"([<>]|(?<=[a-z])!|\\not ?)=", lambda m: {"<": r"\le ", ">": r"\ge "}.get(m[1], r"\ne ")),
    (r"[×·]|\\cdot(?!s)|(?<=\d )x(?= \d)", r"\\times "),
    (rf"(?<![a-zA-Z\\])(pi\b|(?:{FUNCTIONS})(?= ?[\d(\\_^{{]| [b-z]\b|x\b))", r"\\\1"),
    (rf"(\\sqrt|[_^]) *+(?:{_PARENTHESES}|(-?\d+(?:\.\d+)?|-?[a-zA-Z]|\\pi))", r"\1{\2\3}"),
    (r"(?<=\d) (\d++) ?/ ?(\d+)", r"\\frac{\1}{\2}"),
    (r"(\\frac) ?(\w)", r"\1{\2}"),
    (r"(\\frac\{(?:[^{}]|\{[^{}]*\})*+\}) ?(\w)", r"\1{\2}"),
    # Units.
    (r"(?<=\d) *\(([ckm]m|kg|厘米|米|度)(\^\{\d\})?\)", r" \1\2"),
    (r"(?<=[\d}i]) +(?:square|sq\.?) (?!root)([a-z]+)", r" \1^{2}"),
    (r"(?<=[\d}i]) +cubic ([a-z]+)", r" \1^{3}"),
    (r"([\d}] *+[a-z]++(?:\^\{\d\})?) ++per (?!cent)", r"\1/"),
    *(
        (rf"{_BEFORE_UNIT}(?:{names})(?![a-zA-Z])", " " + names.partition("|")[0])
        for names in _UNITS.split(";")
    ),
    (r"(?<=[a-z}]/) +(?=[a-z])", ""),  # The rules above leave "km/ h".
    # A range gives its unit once: "5 cm to 7 cm" is "5-7 cm".
    (r"(?<=\d)( [%°]| [a-z]{2,}| [mgshL]|)(?: ?- ?| to )(?=-?[\d.]++\1(?![a-z]))", "-"),
    (" +", " "),
]


def tidy(text: str) -> str:
    """The text without LaTeX and Markdown formatting, and with spelled numbers as digits."""
    # NFKC alone would turn 2⁴ into 24, 52₈ into 528 and 3½ into 31/2.
    text = re.sub(r"(?:(?<=[\d)])|(?<=log))([₀-₉]+)", r"_{\1}", text)
    text = re.sub("([⁰¹²³⁴-⁹⁻]+)", r"^{\1}", text).replace("º", "°").replace("’", "'")
    text = unicodedata.normalize("NFKC", re.sub("(?=[¼-¾⅐-⅞])", " ", text)).replace("⁄", "/")
    text = text.translate({ord(symbol): rf"\{name} " for symbol, name in _COMMANDS.items()})
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()
