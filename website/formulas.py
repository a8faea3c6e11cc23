"""LaTeX to MathML, which browsers draw by themselves, so that the site loads no script for it."""

import html
import re
from xml.etree.ElementTree import Element, tostring

from latex2mathml.converter import convert_to_element

_CODE_OR_FORMULA = re.compile(
    r"^ *(?P<fence>`{3,}).*?^ *(?P=fence)|`[^`\n]*`|<table.*?</table>"
    r"|\$\$(?P<block>.+?)\$\$|\$(?P<inline>[^\s$](?:[^$\n]*[^\s$])?)\$",
    re.DOTALL | re.MULTILINE,
)
_SCRIPTED = {"msub", "msup", "msubsup", "munder", "munderover"}
_OPENING, _CLOSING, _BARS = set("([{⌊⌈"), set(")]}⌋⌉"), set("|‖")
_TIGHT = {"lspace": "0", "rspace": "0"}
# Where the converter takes an operator for a variable or the reverse, or picks a character of plain text.
_SYMBOLS = {"∞": ("mi", "∞"), "…": ("mi", "…"), "~": ("mo", "∼"), "^": ("mo", "\u0302")}


def to_mathml(markdown: str) -> str:
    """Convert each `$...$` and `$$...$$` outside code."""

    def replace(match: re.Match[str]) -> str:
        if match["inline"]:
            return f"<span>{_convert(match['inline'], 'inline')}</span>"  # or Markdown may start a new block
        if match["block"]:  # a browser breaks no formula, so those that stand side by side are kept apart
            parts = (
                re.split(r"(?:\\qquad\b\s*)+", match["block"])
                if r"\begin" not in match[0]
                else [match["block"]]
            )
            return f'<div class="formulas">{"".join(_convert(part, "block") for part in parts)}</div>'
        return match[0]

    return _CODE_OR_FORMULA.sub(replace, markdown)


def _convert(latex: str, display: str) -> str:
    math = convert_to_element(" ".join(latex.split()), display=display)
    for node in math.iter():
        if node.tag == "mo" and len(node):  # from \mathrel
            node.text, node[:] = "".join(node.itertext()), []
        text = html.unescape(node.text or "")
        node.tag, node.text = _SYMBOLS.get(text, (node.tag, text))
    for node in list(math.iter()):
        if node.tag in ("mrow", "mtd"):
            _space_out(node)
        elif node.tag in _SCRIPTED:
            _place_scripts(node, display)
        else:
            _set_symbol(node)
    for node in math.iter():  # as entities, which neither HTML nor Markdown takes for markup
        node.text = re.sub(r"[^A-Za-z0-9. ]", lambda c: f"&#{ord(c[0])};", node.text or "")
    return tostring(math, encoding="unicode", short_empty_elements=False).replace("&amp;", "&")


# The three functions below set an element as TeX would, where the converter and a browser would not.


def _set_symbol(node: Element) -> None:
    text = node.text or ""
    if node.tag == "mi" and re.fullmatch("[Α-Ω]", text):
        node.set("mathvariant", "normal")
    elif node.tag == "mo" and (text in {"/", "⊤", *_BARS} or _is_function(node)):
        node.attrib |= _TIGHT
    elif node.tag == "mtext" and re.fullmatch("[A-Za-z]{2,}", text):
        node.tag = "mi"  # or a browser sets "a − b" without spaces


def _place_scripts(node: Element, display: str) -> None:
    base, *scripts = node
    for operator in (part for script in scripts for part in script.iter("mo") if part.text != "mod"):
        operator.attrib |= {"lspace": "0.05em", "rspace": "0.05em"}
    if node.tag == "msup" and scripts[0].text == "′":  # which the font has raised already
        node.tag = "mrow"
    elif node.tag == "msub" and base.text in ("max", "min") and display == "block":
        node.tag = "munder"
    elif node.tag == "msub" and base.tag == "mi":  # the subscript of y stands level with that of x
        node[0] = Element("mpadded", depth="0")
        node[0].append(base)


def _space_out(row: Element) -> None:
    """A thin space sets a function's name apart from a factor beside it. A sign sticks to its number."""
    spaced: list[Element] = []
    for node in row:
        follows_factor = bool(spaced) and _ends_a_factor(spaced[-1])
        if node.tag == "mo" and node.text in ("−", "+", "±", ",") and not follows_factor:  # or 1{,}000
            node.attrib |= _TIGHT
        elif follows_factor and "mspace" not in (spaced[-1].tag, node.tag):
            is_argument = _is_function(spaced[-1]) and _base(node).tag != "mo" and not _is_bracketed(node)
            if is_argument or _is_function(node):
                spaced.append(Element("mspace", width="0.167em"))
        spaced.append(node)
    row[:] = spaced


def _base(node: Element) -> Element:
    return _base(node[0]) if node.tag in _SCRIPTED else node


def _is_function(node: Element) -> bool:
    """Such as log or max. A variable has one letter."""
    base = _base(node)
    return base.tag in ("mi", "mo") and bool(re.fullmatch("(?!mod$)[A-Za-z]{2,}", base.text or ""))


def _ends_a_factor(node: Element) -> bool:
    base = _base(node)
    return base.tag != "mo" or base.text in _CLOSING | _BARS or _is_function(base)


def _is_bracketed(node: Element) -> bool:
    base = _base(node)
    return (base[0] if base.tag == "mrow" and len(base) else base).text in _OPENING
