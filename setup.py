"""Maps the four top-level folders into the one `restrike` package, and builds the optional C extensions."""

from setuptools import Extension, find_packages, setup

FOLDERS = {
    "restrike": "trainer",
    "restrike.plugins": "plugins",
    "restrike.accelerators": "accelerators",
    "restrike.data": "data",
}

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{package}.{inner}" for package, folder in FOLDERS.items() for inner in find_packages(folder)),
    ],
    package_data={"restrike": ["py.typed"]},
    # They change only the speed, so the installation goes on if there is no compiler or no libjpeg-turbo.
    ext_modules=[
        Extension(f"restrike.data.images.{name}", [f"data/images/{name}.c"], libraries=libraries, optional=True)
        for name, libraries in {"jpeg_window": ["jpeg"], "planes": []}.items()
    ],
)
