"""A step-through of a launch: HTML with no script, which loads nothing.

Every step is in the page, as a layer over one drawing of the operands. A style sheet turns a row of radio
buttons into the choice of a layer. The form around them keeps two step-throughs on one page apart.

An untrusted Jupyter notebook drops style sheets and SVG, and disables radio buttons. It keeps inline styles
and `<details>`. So the drawing uses only inline styles, and each layer lies in a `<details>`, which shows
and hides it when the style sheet is gone.

On a narrow screen the drawing shrinks, while text and buttons keep their size. So the drawing's lengths are
percentages of its width, and the room for text is in pixels.
"""

import dataclasses
import html
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from zoo.core.arguments import whole_number
from zoo.tools.drawing import operands as drawing
from zoo.tools.drawing.operands import BLUE, ORANGE, TILE, corners_of, plane
from zoo.tools.launches.costs import Block, Launch
from zoo.tools.tables import shape_text

_MOST_STEPS = 64
_MOST_TILES = 256  # steps × operands, which is what the size of the page grows with
_MOST_LINES = 32  # between the tiles along one axis
_PANELS_IN_A_ROW = 3
_PANEL, _GAP, _LINE, _LABEL = 184, 24, 18, 56  # pixels; a label has room to wrap to four lines
_WIDTH = _PANELS_IN_A_ROW * (_PANEL + _GAP) - _GAP

# `label + details` is one step. The label after the chosen step also draws the "next" button, and the one
# before it "back". A site's own rules for `details` are strong, hence `!important`. The radio buttons lie
# unseen beside "back" and "next", because a browser scrolls to the one that is chosen.
_STYLE = """@supports selector(::details-content){
.zoo-steps details{all:unset!important;display:contents!important}
.zoo-steps details::details-content{content-visibility:visible;display:contents}
.zoo-steps summary,.zoo-steps>small,.zoo-steps details>div{display:none!important}
.zoo-steps :has(:checked)+details>div{display:contents!important}
.zoo-steps details:has(~label :checked)>div{display:contents!important;visibility:hidden}
.zoo-steps details:has(~label :checked) i{visibility:visible;background:#8FA3B5!important;opacity:.15}
.zoo-steps label{display:inline-block!important;width:44px;margin:2px 2px 0 0;border-radius:3px;
background:#8883;line-height:44px;text-align:center;cursor:pointer;user-select:none}
.zoo-steps label:has(:checked){background:#0072B2;color:#fff}
.zoo-steps label:has(:focus-visible){outline:2px solid}
.zoo-steps input{position:absolute;top:var(--controls);margin-top:var(--drawn);opacity:0;pointer-events:none}
.zoo-steps label:has(+details+label :checked)::before,.zoo-steps :has(:checked)+details+label::before{
position:absolute;top:var(--controls);margin-top:var(--drawn);width:90px;border-radius:3px;background:#8883}
.zoo-steps label:has(+details+label :checked)::before{content:"back";left:0}
.zoo-steps :has(:checked)+details+label::before{content:"next";left:92px}
}""".replace("\n", "")


@dataclasses.dataclass(frozen=True, repr=False)
class Steps:
    """A step-through. It shows itself in a notebook, and `html` goes into any page as it is."""

    title: str
    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page for a browser. The file must not exist."""
        head = '<!doctype html><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        with Path(path).open("x", encoding="utf-8") as file:
            file.write(f"{head}<title>{_text(self.title)}</title>{self.html}\n")

    def __repr__(self) -> str:
        return f"A step-through of {self.title}. Show it in a notebook, or call .save('steps.html')."

    def _repr_html_(self) -> str:
        return self.html


class _Panel:
    """The place of one operand in the drawing. Pairs are (down, across), in pixels at the full width.

    `corner` leaves out the text above the panel, which is `text` pixels high at any width.
    """

    def __init__(self, block: Block, text: int, corner: tuple[int, int], size: Sequence[int]) -> None:
        self.block, self.text, self.corner = block, text, np.array(corner)
        self.low, high = drawing.extent(block)
        self.scale = np.array(size) / (high - self.low)

    def box(self, corner: Sequence[int], lengths: Sequence[int], style: str, least: int = 0) -> str:
        """A rectangle, given in elements of the array, and at least `least` pixels each way."""
        near, far = (
            np.round(self.corner + (point - self.low) * self.scale).astype(int)
            for point in (np.array(corner), np.add(corner, lengths))
        )
        (top, left), (height, width) = near, np.maximum(far - near, least)
        return _placed("i", self.text, top, left, width, f"padding-top:{_percent(height)};{style}")

    def backdrop(self) -> Iterator[str]:
        size = plane(self.block.array_shape)
        yield self.box((0, 0), size, f"background:{TILE};opacity:.25")
        for n in range(2 if self.block.starts is not None else 0):
            edges = np.unique(corners_of(self.block)[:, n])
            for edge in edges[edges > 0] if len(edges) <= _MOST_LINES else ():
                corner, lengths = [0, 0], list(size)
                corner[n], lengths[n] = edge, 0
                yield self.box(corner, lengths, f"border-{('top', 'left')[n]}:1px solid {TILE}")
        yield self.box((0, 0), size, f"outline:1px solid {TILE}")

    def tile(self, step: int) -> str:
        if self.block.starts is None:
            return ""
        style = f"background:{ORANGE if self.block.is_output else BLUE}"
        return self.box(corners_of(self.block)[step].tolist(), plane(self.block.shape), style, least=3)


def step_through(launch: Launch, names: Sequence[str] | None = None, start: int = 0) -> Steps:
    names = drawing.operand_names(launch, names)
    total = drawing.require_steps(launch.grid)
    if whole_number("start", start, least=0) >= total:
        raise ValueError(f"start must be the number of a step, below {total}, but got {start}.")
    shown = range(start, min(total, start + min(_MOST_STEPS, max(2, _MOST_TILES // len(names)))))
    title = f"{launch.name}, grid {launch.grid}"

    panels, backdrop, drawn = _lay_out(launch.blocks, names)
    top, height = panels[-1].text + 12, (1 + len(names)) * _LINE + 8
    parts = [
        f"<style>{_STYLE}</style>",
        f'<div style="height:{top + height + 56}px;margin-bottom:{_percent(drawn)}">',
        _placed("b", 0, 0, 0, _WIDTH, "overflow:hidden;white-space:nowrap", _text(title)),
        *backdrop,
        "</div>",
    ]
    moves = [launch.moves(block) for block in launch.blocks]
    for step in shown:
        position = drawing.step_position(launch.grid, step)
        lines = [f"step {step}, at {position}" + ("" if launch.step_flops[step] else ": no FLOPs")]
        for name, block, moved in zip(names, launch.blocks, moves, strict=True):
            verb = ("stored" if block.is_output else "loaded") if moved[step] else "stays on the chip"
            lines.append(f"{name} {drawing.tile_caption(block, step)}: {verb}")
        # The words are opaque, so that where several steps are open the last one's can be read.
        style = "padding:4px 0;text-indent:8px;overflow:auto;white-space:nowrap;background:#37474F;color:#fff"
        words = _placed("div", top, drawn, 0, _WIDTH, style, "".join(f"<div>{_text(s)}</div>" for s in lines))
        checked, opened = (" checked", " open") if step == start else ("", "")
        parts.append(
            f'<label style="display:none"><input type="radio" name="step"{checked}>{step}</label>'
            f'<details{opened} style="float:left;width:50px"><summary>{step}</summary>'
            f"<div>{''.join(panel.tile(step) for panel in panels)}{words}</div></details>"
        )
    note = "Blue tiles are read, and orange ones written."
    if len(shown) < total:
        note += f" These are steps {shown[0]} to {shown[-1]} of {total:,}; start= shows others."
    parts.append(f'<div style="clear:both;padding-top:4px">{note}</div>')
    parts.append("<small>Click a step to show or hide it. A trusted notebook shows one at a time.</small>")
    style = f"position:relative;max-width:{_WIDTH}px;font-family:sans-serif;font-size:13px"
    style += f";line-height:{_LINE}px;--controls:{top + height + 8}px;--drawn:{_percent(drawn)}"
    form = f'<form class="zoo-steps mathjax_ignore" style="{style}">{"".join(parts)}</form>'
    return Steps(title, f'<div style="padding:2px">{form}</div>')


def _lay_out(blocks: Sequence[Block], names: Sequence[str]) -> tuple[list[_Panel], list[str], int]:
    """Each operand's panel, the HTML that no step changes, and its height without the text.

    Long axes are shortened, but axes of equal size get equal length.
    """
    longest = max(1, *(n for block in blocks for n in plane(block.array_shape)))
    strips = all(plane(block.array_shape)[0] == 1 for block in blocks)  # they read best one above another
    columns, room = (1, _WIDTH) if strips else (_PANELS_IN_A_ROW, _PANEL)
    reach = room if strips or len(blocks) <= columns else 0.6 * room  # so that several rows fit a screen
    panels, parts, top, bottom = [], [], 0, 0
    for n, (block, name) in enumerate(zip(blocks, names, strict=True)):
        row, column = divmod(n, columns)
        top, left, text = top if column else bottom, column * (room + _GAP), _LINE + row * (_LABEL + 8) + 4
        shape = plane(block.array_shape)
        size = [20 if n == 1 else max(36, round(reach * math.sqrt(n / longest))) for n in shape]
        panels.append(_Panel(block, text + _LABEL + 4, (top, left), size))
        label = f"{_text(name)}: {shape_text(block.array_shape)}<br>tiles of {shape_text(block.shape)}"
        style = f"height:{_LABEL}px;align-content:end;overflow:hidden;font-size:12px;line-height:14px"
        parts.append(_placed("div", text, top, left, min(room + _GAP - 8, _WIDTH - left), style, label))
        parts += panels[-1].backdrop()
        bottom = max(bottom, top + size[0])
    return panels, parts, bottom


def _placed(tag: str, text: int, top: int, left: int, width: int, style: str, content: str = "") -> str:
    """An element that lies `top` down the drawing, and lower by `text` pixels that never shrink."""
    place = f"top:{text}px;margin-top:{_percent(top)};left:{_percent(left)};width:{_percent(width)}"
    return f'<{tag} style="position:absolute;{place};{style}">{content}</{tag}>'


def _percent(pixels: int) -> str:
    """Of the drawing's width, which is what a percentage means even in a vertical margin or padding."""
    return f"{100 * pixels / _WIDTH:.3g}%"


def _text(text: str) -> str:
    """On one line and without a dollar sign, so that a page reads no Markdown and no formula in it."""
    return html.escape(" ".join(text.split())).replace("$", "&#36;")
