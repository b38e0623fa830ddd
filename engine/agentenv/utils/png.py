"""Encodes an image as base64 PNG, for use in JSON."""

import base64
import io

import numpy as np
from PIL import Image


def encode_png_base64(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return base64.b64encode(buffer.getbuffer()).decode()
