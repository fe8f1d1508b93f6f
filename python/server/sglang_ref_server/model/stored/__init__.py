"""A checkpoint's tensors as floats, whichever way its files store them."""

from pathlib import Path

from ...checkpoint.files import GGUF_LINK
from ...checkpoint.quantisation import read_quantisation
from ...config import StartupError
from . import fp8, mxfp4
from .plain import FLOAT_TYPES, Stored, index_safetensors

__all__ = ["FLOAT_TYPES", "Stored", "index_tensors"]


def index_tensors(folder: Path) -> dict[str, Stored]:
    """List the tensors under the names that an unquantised checkpoint has, and read none yet."""
    quantisation = read_quantisation(folder)
    if quantisation is None:
        return index_safetensors(folder)
    if quantisation.method == "gguf":
        from .gguf_tensors import index_gguf

        if not (folder / GGUF_LINK).is_symlink():
            raise StartupError("a GGUF model is loaded from its own file, without a config.json")
        return index_gguf((folder / GGUF_LINK).readlink())
    tensors = index_safetensors(folder)
    if quantisation.method == "fp8":
        return fp8.dequantised(tensors, quantisation.blocks)
    return mxfp4.dequantised(tensors)
