"""Builds the C extensions. All else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup


def extension(package: str, name: str) -> Extension:
    """The module that the C files in a package's csrc folder make."""
    sources = f"{package.replace('.', '/')}/csrc/**"
    return Extension(
        f"{package}.{name}",
        sources=sorted(glob(f"{sources}/*.c", recursive=True)),
        depends=sorted(glob(f"{sources}/*.h", recursive=True)),
        # A fused a * b + c would change the bits, and Clang fuses unless told not to.
        extra_compile_args=["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"],
        libraries=["m", "pthread"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        optional=True,  # Without a compiler the package still installs, and says what it lacks.
    )


setup(
    ext_modules=[
        extension("bonsai_mlx.backends.cpu", "_native"),
        extension("bonsai_mlx.formats.gguf", "_base_three"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
