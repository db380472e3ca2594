"""Small pieces of HTML. Arguments called `text` are escaped here, and those called `html` are trusted."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from nbmem.ui.style import COLOURS, ROOT_CLASSES, STYLE
from nbmem.units import format_bytes


def plain(text: object) -> str:
    """A file's name need not be valid UTF-8, but a message to the page must."""
    return escape(str(text).encode(errors="replace").decode())


def div(kind: str, *html: str) -> str:
    return f'<div class="nbmem-{kind}">{"".join(html)}</div>'


def page(*html: str) -> str:
    """For an output of its own: on Colab no style reaches it from another cell."""
    return f'{STYLE}<div class="{ROOT_CLASSES}">{div("stack", *html)}</div>'


def quiet(text: object) -> str:
    return f'<span class="nbmem-quiet">{plain(text)}</span>'


def note(text: object, tone: str = "plain") -> str:
    """The tone is plain, good, warning or bad."""
    return f'<div class="nbmem-note nbmem-{tone}">{plain(text)}</div>'


def heading(text: str, beside_html: str = "") -> str:
    return div("spread", f"<b>{plain(text)}</b><span>{beside_html}</span>")


def folded(text: str, html: str, tone: str = "") -> str:
    kind = f' class="nbmem-note nbmem-{tone}"' if tone else ""
    return f"<details{kind}><summary>{plain(text)}</summary>{html}</details>"


def table(rows_html: Sequence[Sequence[str]], scrolls: bool = False) -> str:
    """A grid, because every notebook has its own idea of how a <table> looks."""
    if not rows_html:
        return ""
    cells = "".join(f"<div>{cell}</div>" for row in rows_html for cell in row)
    columns = f"fit-content(50%) repeat({len(rows_html[0]) - 1}, minmax(0, 1fr))"
    kind = "nbmem-table nbmem-scrolls" if scrolls else "nbmem-table"
    return f'<div class="{kind}" style="grid-template-columns:{columns}">{cells}</div>'


def bar(amounts: Mapping[str, float], limit: float, thin: bool = False) -> str:
    """Stacks amounts, named by their colours. Where they pass the limit, a red line marks it."""
    total = sum(amounts.values())
    scale = 100 / (max(total, limit) or 1)
    parts = [
        f'<div style="width:{size * scale:.2f}%;background:{COLOURS[name]}"></div>' for name, size in amounts.items()
    ]
    mark = f'<b style="left:{limit * scale:.2f}%" title="the limit"></b>' if total > limit else ""
    return div("bar nbmem-thin" if thin else "bar", *parts, mark)


def legend(entries: Iterable[tuple[str, str]]) -> str:
    """Each entry is a colour, or the name of one, and a text."""
    keys = (f'<span><i style="background:{COLOURS.get(name, name)}"></i>{plain(text)}</span>' for name, text in entries)
    return div("legend", *keys)


def sizes_legend(sizes_bytes: Mapping[str, int]) -> str:
    return legend((name, f"{name} {format_bytes(size)}") for name, size in sizes_bytes.items() if size)


def gauge(text: str, sizes_bytes: Mapping[str, int], limit_bytes: int, thin: bool = False) -> str:
    against = f"<b>{format_bytes(sum(sizes_bytes.values()))}</b> {quiet(f'of {format_bytes(limit_bytes)}')}"
    return f"<div>{heading(text, against)}{bar(sizes_bytes, limit_bytes, thin)}</div>"
