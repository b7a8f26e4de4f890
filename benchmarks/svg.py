"""The pieces that the charts are drawn from."""

from html import escape

MPKC, BASELINE, GRID = "#1f6fc4", "#9aa4b0", "#e3e7ec"


def opening(width: int, height: int) -> str:
    """An image cannot know the colour of the page around it, so it brings its own background."""
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    background = '<rect width="100%" height="100%" rx="8" fill="white"/>'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">\n{background}'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x:g}" y="{y:g}" dy=".35em" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'
