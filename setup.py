"""Maps the four top-level folders into the one `restrike` package."""

from setuptools import find_packages, setup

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
)
