"""The style sheet, and small pieces of HTML. Arguments called `text` are escaped here, and `html` ones are trusted.

Text takes the page's colour and surfaces are translucent, so any theme suits.
"""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from nbmem.files import printable
from nbmem.units import format_bytes

COLOURS = {
    "weights": "#4f83e3",
    "gradients": "#f0a23b",
    "optimizer": "#a277e0",
    "activations": "#2fb49b",
    "overhead": "#939aa5",
    "limit": "#e5534b",
}
RANK_COLOURS = "#d6336c", "#5c940d", "#0b7285", "#9c6644", "#e8590c", "#5f3dc4", "#868e96", "#c9a400"
# MathJax, old and new, would take a caption's $x$ for a formula.
ROOT_CLASSES = "nbmem tex2jax_ignore mathjax_ignore"

STYLE = """<style>
.nbmem { color: var(--jp-ui-font-color1, var(--colab-primary-text-color, currentColor)); max-width: 1080px;
  font: 13px/1.45 var(--jp-ui-font-family, system-ui, sans-serif); --line: #8884; --surface: #8881; }
.nbmem .widget-box, .nbmem.widget-box { overflow: visible; gap: 8px 12px; }
.nbmem .jupyter-widgets { margin: 0; }
.nbmem .widget-html > .widget-html-content { line-height: 1.45; min-width: 0; color: inherit; font-size: 13px; }
.nbmem .widget-html:has(> .widget-html-content:empty), .nbmem .widget-html:has(.widget-html-content > style:only-child),
.nbmem .widget-box:empty { display: none; }
.nbmem .jupyter-button { width: auto; flex: none; padding: 0 14px; border-radius: 5px; box-shadow: none; }
.nbmem input[type=text], .nbmem select, .nbmem textarea { border-radius: 5px; }
.nbmem .widget-dropdown > select { appearance: auto; background-image: none; padding-right: 4px; }
.nbmem details.nbmem-note { margin: 4px 0; }
.nbmem .widget-checkbox input { margin-right: 6px; vertical-align: -2px; }
.nbmem .nbmem-fold { background: none; padding: 0; font-weight: 600; color: inherit; align-self: flex-start;
  height: 20px; line-height: 20px; }
.nbmem .nbmem-fold:hover:enabled, .nbmem .nbmem-fold:focus:enabled, .nbmem .nbmem-fold:active {
  box-shadow: none; outline: none; background: none; text-decoration: underline; }
.nbmem .widget-box.nbmem-field { gap: 2px; }
.nbmem .nbmem-card { border: 1px solid var(--line); border-radius: 8px; padding: 12px 14px; box-sizing: border-box; }
.nbmem-title { font-size: 15px; font-weight: 600; }
.nbmem-quiet { opacity: .7; font-weight: 400; }
.nbmem-stale { opacity: .35; }
.nbmem-stack { display: flex; flex-direction: column; gap: 8px; min-width: 0; overflow-wrap: anywhere; }
.nbmem-spread { display: flex; justify-content: space-between; align-items: baseline; gap: 0 12px; flex-wrap: wrap; }
.nbmem-row { display: flex; flex-wrap: wrap; gap: 10px 20px; }
.nbmem-row > * { flex: 1 1 220px; min-width: 0; }
.nbmem-bar { display: flex; position: relative; height: 18px; border-radius: 4px; background: #8883; margin: 3px 0; }
.nbmem-bar.nbmem-thin { height: 7px; }
.nbmem-bar > :first-child { border-radius: 4px 0 0 4px; }
.nbmem-bar > b { position: absolute; top: -4px; bottom: -4px; width: 3px; background: #e5534b;
  box-shadow: 0 0 0 1px #fff; }
.nbmem-legend { display: flex; flex-wrap: wrap; gap: 1px 10px; font-size: 11px; }
.nbmem-legend i { display: inline-block; width: 9px; height: 9px; border-radius: 2px; margin-right: 5px; }
.nbmem-note { border-left: 3px solid #939aa5; background: var(--surface); padding: 5px 10px; border-radius: 3px;
  overflow-wrap: anywhere; }
.nbmem-good { border-color: #2fb49b; background: #2fb49b1f; }
.nbmem-bad { border-color: #e5534b; background: #e5534b1f; }
.nbmem-warning { border-color: #f0a23b; background: #f0a23b1f; }
.nbmem-table { display: grid; }
.nbmem-table > div { padding: 3px 16px 3px 0; border-bottom: 1px solid #8882; align-content: center;
  overflow-wrap: anywhere; }
.nbmem-scrolls { overflow: auto; max-height: 260px; }
.nbmem-pair { align-items: flex-end; }
.nbmem-pair > * { flex-basis: 130px; }
.nbmem-help { font-size: 11px; line-height: 1.3; opacity: .75; }
.nbmem-examples { display: flex; gap: 4px 16px; flex-wrap: wrap; font-size: 12px; }
.nbmem-examples > * { flex: 1 1 140px; min-width: 0; max-height: 150px; overflow: auto; overflow-wrap: anywhere; }
.nbmem-examples img { float: left; margin-right: 8px; max-height: 64px; }
.nbmem .widget-upload { width: auto; }
/* Where a notebook is opened without its kernel, JupyterLab puts an error in the place of each widget. */
.jp-OutputArea:has(.nbmem) .jp-OutputArea-output.jupyter-widgets:not(:has(*)) { font-size: 0; }
.jp-OutputArea:has(.nbmem) .jp-OutputArea-output.jupyter-widgets:not(:has(*))::after {
  content: "Run this cell again to bring back its controls."; font-size: 13px; opacity: .7; }
.nbmem-metrics .nbmem-table { max-width: 560px; }
.nbmem-narrow { max-width: 720px; }
.nbmem-blank { visibility: hidden; }
.nbmem-label { font-size: 12px; font-weight: 600; }
.nbmem mark { background: #2fb49b40; color: inherit; padding: 0; }
.nbmem-said { white-space: pre-wrap; }
.nbmem a { color: #4f83e3; }
.nbmem summary { cursor: pointer; font-weight: 600; display: block; list-style: none; }
.nbmem summary::before { content: "▸ "; }
.nbmem details[open] > summary::before { content: "▾ "; }
.nbmem svg { width: 100%; height: auto; display: block; }
.nbmem img, .nbmem video { max-width: 100%; max-height: 320px; border-radius: 4px; display: block; }
.nbmem img.nbmem-plot { width: 100%; max-height: none; }
.nbmem audio { height: 30px; width: 240px; max-width: 100%; display: block; }
.nbmem pre { background: var(--surface); padding: 10px; margin: 0; border-radius: 5px; white-space: pre-wrap;
  overflow-wrap: anywhere; font: 12px/1.5 var(--jp-code-font-family, monospace); color: inherit; }
</style>"""


def rank_colour(rank: int) -> str:
    """Return the colour of a rank, or of a run among several."""
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def plain(text: object) -> str:
    """Escape text for HTML. Bytes of a file's name that are not UTF-8 are escaped too."""
    return escape(printable(str(text)))


def div(kind: str, *html: str) -> str:
    """Wrap HTML in a div of the class `nbmem-KIND`."""
    return f'<div class="nbmem-{kind}">{"".join(html)}</div>'


def page(*html: str) -> str:
    """Return the HTML of a whole output, with the style sheet, as Colab isolates each cell's output."""
    return f'{STYLE}<div class="{ROOT_CLASSES}">{div("stack", *html)}</div>'


def quiet(text: object) -> str:
    """Return text in a faded colour."""
    return f'<span class="nbmem-quiet">{plain(text)}</span>'


def note(text: object, tone: str = "plain") -> str:
    """Return text in a box, whose tone is plain, good, warning or bad."""
    return f'<div class="nbmem-note nbmem-{tone}">{plain(text)}</div>'


def heading(text: str, beside_html: str = "") -> str:
    """Return a bold title, with something at the right end of its line."""
    return div("spread", f"<b>{plain(text)}</b><span>{beside_html}</span>")


def folded(text: str, html: str, tone: str = "") -> str:
    """Return a title that shows `html` on a click. With a tone it looks like a `note`."""
    kind = f' class="nbmem-note nbmem-{tone}"' if tone else ""
    return f"<details{kind}><summary>{plain(text)}</summary>{html}</details>"


def table(rows_html: Sequence[Sequence[str]], scrolls: bool = False) -> str:
    """Return a table. It is a CSS grid, because every notebook has its own idea of how a <table> looks."""
    if not rows_html:
        return ""
    cells = "".join(f"<div>{cell}</div>" for row in rows_html for cell in row)
    columns = f"fit-content(50%) repeat({len(rows_html[0]) - 1}, minmax(0, 1fr))"
    kind = "nbmem-table nbmem-scrolls" if scrolls else "nbmem-table"
    return f'<div class="{kind}" style="grid-template-columns:{columns}">{cells}</div>'


def bar(amounts: Mapping[str, float], limit: float, thin: bool = False) -> str:
    """Return a bar of stacked amounts, each named by its key in `COLOURS`. A red line marks a limit that they pass."""
    total = sum(amounts.values())
    scale = 100 / (max(total, limit) or 1)
    parts = [
        f'<div style="width:{size * scale:.2f}%;background:{COLOURS[name]}"></div>' for name, size in amounts.items()
    ]
    mark = f'<b style="left:{limit * scale:.2f}%" title="the limit"></b>' if total > limit else ""
    return div("bar nbmem-thin" if thin else "bar", *parts, mark)


def legend(entries: Iterable[tuple[str, str]]) -> str:
    """Return a colour key. Each entry is a colour, or its key in `COLOURS`, and a text."""
    keys = (f'<span><i style="background:{COLOURS.get(name, name)}"></i>{plain(text)}</span>' for name, text in entries)
    return div("legend", *keys)


def sizes_legend(sizes_bytes: Mapping[str, int]) -> str:
    """Return the colour key of a bar of memory, with the size of each category."""
    return legend((name, f"{name} {format_bytes(size)}") for name, size in sizes_bytes.items() if size)


def gauge(text: str, sizes_bytes: Mapping[str, int], limit_bytes: int, thin: bool = False) -> str:
    """Return a titled bar of memory, with its total and its limit in figures."""
    against = f"<b>{format_bytes(sum(sizes_bytes.values()))}</b> {quiet(f'of {format_bytes(limit_bytes)}')}"
    return f"<div>{heading(text, against)}{bar(sizes_bytes, limit_bytes, thin)}</div>"
