"""Draws the data of retrieval.py: a character is a class, and each font gives one image of it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

SIZE = 24
INSTALL = (
    "apt-get install fonts-noto-cjk fonts-wqy-zenhei fonts-wqy-microhei fonts-arphic-ukai "
    "fonts-arphic-uming fonts-hanazono fonts-droid-fallback fonts-babelstone-han fonts-lxgw-wenkai"
)
CHINESE_FONTS = [
    Path("/usr/share/fonts", name)
    for name in (
        "opentype/noto/NotoSansCJK-Regular.ttc",
        "truetype/arphic/ukai.ttc",
        "opentype/noto/NotoSerifCJK-Bold.ttc",
        "truetype/wqy/wqy-microhei.ttc",
        "truetype/hanazono/HanaMinA.ttf",
        "opentype/noto/NotoSansCJK-Bold.ttc",
        "truetype/arphic/uming.ttc",
        "truetype/wqy/wqy-zenhei.ttc",
        "truetype/lxgw-wenkai/LXGWWenKai-Regular.ttf",
        "opentype/noto/NotoSerifCJK-Regular.ttc",
        "truetype/droid/DroidSansFallbackFull.ttf",
        "truetype/babelstone/BabelStoneHan.ttf",
    )
]


def _shared_letters(fonts: Sequence[Path]) -> list[str]:
    codes = set.intersection(*(set(FT2Font(str(path)).get_charmap()) for path in fonts))
    return [chr(code) for code in sorted(codes) if chr(code).isalpha()]


def _draw(letter: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    """Cut to its ink and stretched to a square, so that a font's margins tell nothing."""
    canvas = Image.new("L", (4 * SIZE, 4 * SIZE))
    ImageDraw.Draw(canvas).text((2 * SIZE, 2 * SIZE), letter, 255, font, anchor="mm")
    return np.asarray(canvas.crop(canvas.getbbox()).resize((SIZE, SIZE), Image.Resampling.BOX))


def draw_letters(fonts: Sequence[Path], count: int) -> np.ndarray:
    """Pixels from 0 to 1, as (letters, fonts, pixels). The letters are drawn by lot."""
    if missing := [path for path in fonts if not path.exists()]:
        raise SystemExit(f"{missing[0]} is missing. Give --fonts or, on Debian, run:\n{INSTALL}")
    letters = _shared_letters(fonts)
    if len(letters) < count:
        raise SystemExit(f"The fonts share {len(letters)} letters, not {count}. Lower --classes.")
    letters = np.random.default_rng(0).permutation(letters)[:count].tolist()
    faces = [ImageFont.truetype(path, 2 * SIZE, layout_engine=0) for path in fonts]
    images = np.array([[_draw(letter, face) for face in faces] for letter in letters])
    return images.reshape(count, len(fonts), -1) / np.float32(255)
