"""A second process in which Triton interprets its kernels, since it decides that on import."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def start():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _switch_on)


def _switch_on():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"
