"""An image for a protocol that carries only URLs."""

import base64


def image_url(image: bytes | str) -> str:
    return image if isinstance(image, str) else f"data:;base64,{base64.b64encode(image).decode()}"
