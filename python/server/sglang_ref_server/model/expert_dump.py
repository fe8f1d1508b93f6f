"""The record of experts in SGLang's format, which its `--init-expert-location` reads."""

import io
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray


def save(counts: NDArray[np.int32], path: Path) -> None:
    """`counts` is [steps, layers, experts]. Raises OSError."""
    dump = {
        "rank": 0,
        "logical_count": torch.from_numpy(counts),
        "average_utilization_rate_over_window": None,  # It compares GPUs, and there is only one.
    }
    data = io.BytesIO()  # torch would report a full disk as a RuntimeError.
    torch.save(dump, data)
    with path.open("xb") as file:
        file.write(data.getbuffer())
