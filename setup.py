"""The CPU kernels. They are optional: without a compiler the server uses torch's ops."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("python/server/sglang_ref_server/model/ops/native/kernels")

kernels = Extension(
    "sglang_ref_server.model.ops.native._kernels",
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    # Contraction would let the compiler round differently in different tiles.
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fvisibility=hidden",
    ],
    libraries=["m", "pthread"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
