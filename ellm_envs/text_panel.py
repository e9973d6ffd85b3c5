"""Text drawn beside a video frame."""

import functools
import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEADING_WIDTH, MARGIN = 512, 100, 8
LINE_HEIGHT, LINE_LENGTH, MAX_LINES = 14, 65, 5  # in pixels, in characters, and for each section
BACKGROUND, HEADING_COLOUR = "#16181d", "#f2c14e"


@functools.lru_cache(1024)
def draw_section(heading: str, text: str) -> Image.Image:
    """Most sections stay the same from one frame to the next, and drawing text is slow."""
    lines = textwrap.wrap(text, LINE_LENGTH, max_lines=MAX_LINES, placeholder=" ...") or [""]
    image = Image.new("RGB", (WIDTH, LINE_HEIGHT * len(lines) + 4), BACKGROUND)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    draw.text((MARGIN, 0), heading, HEADING_COLOUR, font)
    for row, line in enumerate(lines):
        draw.text((MARGIN + HEADING_WIDTH, row * LINE_HEIGHT), line, "white", font)
    return image


def draw_text_panel(sections: dict[str, str], height: int) -> np.ndarray:
    """Each section's heading, and beside it its wrapped text. Shape (height, WIDTH, 3)."""
    panel, top = Image.new("RGB", (WIDTH, height), BACKGROUND), MARGIN
    for heading, text in sections.items():
        section = draw_section(heading, text)
        panel.paste(section, (0, top))
        top += section.height
    return np.asarray(panel)


def add_text_panel(frame: np.ndarray, sections: dict[str, str]) -> np.ndarray:
    return np.hstack([frame, draw_text_panel(sections, len(frame))])
