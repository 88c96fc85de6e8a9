"""Builds the CPU kernels. All else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "bonsai_mlx/backends/cpu/csrc/**"

setup(
    ext_modules=[
        Extension(
            "bonsai_mlx.backends.cpu._native",
            sources=sorted(glob(f"{SOURCES}/*.c", recursive=True)),
            depends=sorted(glob(f"{SOURCES}/*.h", recursive=True)),
            # A fused a * b + c would change the bits, and Clang fuses unless told not to.
            extra_compile_args=["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"],
            libraries=["m", "pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,  # Without a compiler the package still installs, and says what it lacks.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
