"""Text drawn beside a video frame."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, LETTERS_PER_LINE, LINE_HEIGHT = 352, 54, 15


def add_text_panel(frame: np.ndarray, sections: dict[str, str]) -> np.ndarray:
    """The frame, with a heading and a wrapped paragraph for each section to its right."""
    panel = Image.new("RGB", (WIDTH, len(frame)), "#16181d")
    draw, font, y = ImageDraw.Draw(panel), ImageFont.load_default(12), 6
    for heading, text in sections.items():
        for line, colour in [
            (heading, "#f2c14e"),
            *((line, "white") for line in textwrap.wrap(text, LETTERS_PER_LINE)),
        ]:
            draw.text((8, y), line, colour, font)
            y += LINE_HEIGHT
        y += 4
    return np.hstack([frame, np.asarray(panel)])
