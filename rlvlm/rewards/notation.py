"""Gives numbers, symbols and units one spelling each, so that answers can be compared whole."""

import re
import unicodedata
from decimal import Decimal

from num2words import num2words

FUNCTIONS = "sqrt|(?:arc)?(?:sin|cos|tan)|cot|log|ln|exp"
_WORDS = {num2words(n): n for n in (*range(20), *range(20, 100, 10))}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_WORD, _SCALE = rf"(?:{'|'.join(_WORDS)})\b", rf" (?:{'|'.join(_SCALES)})\b"
_BELOW_100 = rf"{_WORD}(?:(?<=ty)[ -]{_WORD})?"
_SPELLED = (
    rf"(?i)\b(?:{_BELOW_100}|(?<!\.)\d{{1,9}}(?:\.\d{{1,9}})?(?={_SCALE}))"
    rf"(?:{_SCALE}(?: (?:and )?{_BELOW_100})?){{0,6}}(?:!+(?!\S))?"
)
_GROUPED = r"(?<![\d,.(\[])[1-9]\d{0,2}(?:,\d{3})++(?![\d)\]]|,\d|\\\})"
_UNITS = (  # Each unit's symbol, and then its other names.
    "%|per ?cent;°|degrees?|deg|度;rad|radians?;mm|millimet(?:er|re)s?;cm|centimet(?:er|re)s?|厘米;"
    "km|kilomet(?:er|re)s?;m|met(?:er|re)s?|米;inch|inches|in(?= ?(?:[.,^]|$));ft|foot|feet;"
    "mi|miles?;kg|kilograms?;g|grams?;ml|mL|millilit(?:er|re)s?;L|lit(?:er|re)s?;s|secs?|seconds?;"
    r"min|mins|minutes?;h|hrs?|hours?;days|day;lb|lbs|pounds?|£;dollars|dollar|\$;euros|euro|€;"
    r"am|(?<= )AM|a\.m\.?;pm|(?<= )PM|p\.m\.?"  # In "2AM", AM is a segment.
)
_UNIT_SYMBOLS = "|".join(names.partition("|")[0] for names in _UNITS.split(";"))
_COMMANDS = {"∞": "infty", "∪": "cup", "±": "pm", "∠": "angle", "√": "sqrt", "≤": "le", "≥": "ge"}
_COMMANDS |= {"≠": "ne", "π": "pi", "α": "alpha", "β": "beta", "θ": "theta", "÷": "div"}
_SYMBOLS = {"lt": "<", "gt": ">", "vert": "|", "lvert": "|", "rvert": "|", "colon": ":", "ast": "*"}
_SYMBOLS |= {"lbrace": r"\{", "rbrace": r"\}"}
_STYLES = (
    r"text(?:bf|it|rm|sf|tt|up|sc|normal)?|math(?:rm|bf|it|sf|tt|normal)|[mh]box|operatorname|emph"
    r"|bm|boldsymbol|underline|(?:text)?color\{\w+\}"
)
_SPACE = r"(?<!\\)\\[,:; ]|\\(?:(?:thin|med|thick|en)?space|hspace\{[^{}]*\})|~"
_AFTER_NUMBER = r"(?:(?<=[\d})/])|(?<=\\pi))(?<!^[A-Z]\))(?<![ (][A-Z]\))"  # Not after "(B)".
_PARENTHESES = r"\(((?:[^()]|\([^()]*\))*+)\)"


def _digits(match: re.Match) -> str:
    total = current = Decimal(0)
    for word in re.findall(r"[\w.]+", match[0].lower().replace(" and ", " ")):
        if word in _SCALES and word != "hundred":
            total, current = total + current * _SCALES[word], Decimal(0)
        else:
            current = (
                current * 100 if word == "hundred" else current + Decimal(_WORDS.get(word, word))
            )
    return f"{(total + current).normalize():f}"


_REWRITES: list[tuple] = [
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
    (r"(?m)^ ?(?:[*•]|-(?= [A-Za-z]{5})) |(?<=[(\[{]) | (?=[)\]}!^]|\\\})", ""),
    (r" : |(?<=\d) ?: ?(?=\d++(?! [a-z]))", ":"),
    # Numbers. A comma in brackets separates items, and "the red one" counts nothing.
    (_GROUPED, lambda match: match[0].replace(",", "")),
    (r"(?i)\b((?:the|this|that|each|which|no|pick)(?: (?!is|are)\w+)?) one\b(?! \w{3})", r"\1"),
    (r"(?i)\bone (?=(?:of|is|has|another|moment|can|cannot|could|might|must)\b)", "it "),
    (_SPELLED, _digits),
    (r"(?i)\b(?:minus|negative) (?=\d)|[−–‐负]|(?<!\S)—(?=\d)", "-"),
    # Only the last number keeps its currency, since other dollar signs may be LaTeX's.
    (r"\\?([$€£])(\d++(?:\.\d++)?+)(?![^$\d]*+[$\d])|\\?\$|[€£](?=\d)", r"\2\1"),
    # Symbols.
    (r"\^ ?\{?\\circ\}?|\\(?:text)?degree", "°"),
    (r"\\[cdt](?=frac)", r"\\"),
    (r"[-=]>|[→⇒]|\\(?:implies|Rightarrow|therefore)", " so "),
    (r"[≈∈]|\\(?:approx|in)\b", "="),
    (r"(\\[lgn]e)q(?:slant|q)?", r"\1 "),
    (r"([<>]|(?<=[a-z])!|\\not ?)=", lambda m: {"<": r"\le ", ">": r"\ge "}.get(m[1], r"\ne ")),
    (r"[×·]|\\cdot(?!s)|(?<=\d )x(?= \d)", r"\\times "),
    (rf"(?<![a-zA-Z\\])(pi\b|(?:{FUNCTIONS})(?= ?[\d(\\_^{{]| [b-z]\b|x\b))", r"\\\1"),
    (rf"cbrt ?{_PARENTHESES}", r"\\sqrt[3]{\1}"),
    (rf"abs ?{_PARENTHESES}", r"|\1|"),
    (rf"(\\sqrt|[_^]) *+(?:{_PARENTHESES}|(-?\d+(?:\.\d+)?|-?[a-zA-Z]|\\pi))", r"\1{\2\3}"),
    (r"(?<=\d) (\d++) ?/ ?(\d+)", r"\\frac{\1}{\2}"),
    (r"(\\frac) ?(\w)", r"\1{\2}"),
    (r"(\\frac\{(?:[^{}]|\{[^{}]*\})*+\}) ?(\w)", r"\1{\2}"),
    # Units.
    (r"(?<=\d)-(?=[a-z]{4})", " "),
    # The brackets in "3 (m)" hold a unit. Those in "2(h)" and "2(xy)^2" group a product.
    (r"(?<=\d)(?!\([a-z][)^]) *\(([a-z]{1,2}(?:\^\{\d\})?|[一-鿿]+)\)(?![^ .,。])", r" \1"),
    (r"(?<=[\d}i]) +(?:square|sq\.?) (?!root)([a-z]+)", r" \1^{2}"),
    (r"(?<=[\d}i]) +cubic ([a-z]+)", r" \1^{3}"),
    (r"([\d}] *+[a-z]++(?:\^\{\d\})?) ++per (?!cent)", r"\1/"),
    *(
        (rf"{_AFTER_NUMBER} *+(?:{names})(?![a-zA-Z])", " " + names.partition("|")[0])
        for names in _UNITS.split(";")
    ),
    (r"(?<=[a-z}]/) +(?=[a-z])", ""),  # The rules above leave "km/ h".
    # A range gives its unit once: "5 cm to 7 cm" is "5-7 cm".
    (rf"(?<=\d)( (?:{_UNIT_SYMBOLS})|)(?: ?- ?| to )(?=-?[\d.]++\1(?![a-z]))", "-"),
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
