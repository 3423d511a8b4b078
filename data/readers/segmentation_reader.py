"""Images, each with a file that holds its semantic mask."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from restrike.data import checks
from restrike.data.deferred import UnreadFile
from restrike.data.fingerprint import Fingerprint, listing_digest
from restrike.data.readers.file_reader import images_under, read_text
from restrike.data.readers.image_files import ImageFileReader, abbreviate, existing_folder, files_to_skip, to_nfc
from restrike.data.targets import SPECS, MaskSpec
from restrike.data.types import PathLike, Sample


def segmentation(
    images: PathLike,
    masks: PathLike,
    file_list: PathLike | Iterable[str] | None = None,
    *,
    image_suffix: str = "",
    mask_suffix: str = "",
    ignore: int = 255,
    mapping: Mapping[Any, int] | None = None,
    others: int | None = None,
    threshold: float | None = None,
    resize: bool = False,
    skip_unpaired: bool = False,
    skip_broken: bool = False,
    exclude: Iterable[PathLike] = (),
) -> "SegmentationReader":
    """Reads `images/**/<name>.jpg` with `masks/**/<name>.png`, or other formats, as `image` and a declared `mask`.

    `ops.Decode` decodes both. A mask becomes [height, width], with the stored values or a palette's indices.

    For example, with masks that are white on the object:

        import shutil
        from restrike.data import readers

        shutil.copytree("photos", "masks")
        reader = readers.segmentation("photos", "masks", threshold=127)

    Args:
        images: The folder of images, which may have folders inside.
        masks: The folder of masks, laid out alike. With a suffix that tells them apart, it may be the same folder.
        file_list: Reads these names only, in this order: a list, or a text file with one on each line, as in VOC.
        image_suffix: What follows the name in an image's file name, such as "_leftImg8bit" or "_sat.jpg".
        mask_suffix: The same for a mask, such as "_gtFine_labelIds". Files without their suffix are not read.
        ignore: The value that padding gets. Give the loss the same one.
        mapping: The class of each stored value, or of each colour, as for `ops.DeclareMask`.
        others: The class of all that `mapping` leaves out. Without it, such a pixel is an error.
        threshold: In place of `mapping`: pixels brighter than this become 1, and the rest 0.
        resize: Whether a mask with the image's proportions and another size is scaled to it. If not, that is an error.
        skip_unpaired: Leaves out the images that have no mask. If not, they are an error.
        skip_broken: Decodes every image and mask now, and leaves out the pairs in which one is broken.
        exclude: Paths of images to leave out, such as an earlier reader's `skipped`.
    """
    checks.flags(skip_unpaired=skip_unpaired, skip_broken=skip_broken)
    spec = MaskSpec(ignore=ignore, mapping=mapping, others=others, threshold=threshold, resize=resize)
    cure = "Pass the folder of images, and then that of masks: readers.segmentation('JPEGImages', 'SegmentationClass')."
    image_root, mask_root = existing_folder(images, cure), existing_folder(masks, cure)
    image_files, mask_files = _files(image_root, "image", image_suffix), _files(mask_root, "mask", mask_suffix)
    if image_root.samefile(mask_root):  # A file with both suffixes is of the kind that has the longer one.
        if image_suffix == mask_suffix:
            raise ValueError(f"{image_root} holds both images and masks. Tell them apart with mask_suffix=.")
        longer, shorter = (mask_files, image_files)[:: 1 if len(mask_suffix) > len(image_suffix) else -1]
        for path in longer:
            shorter.pop(path, None)
    named_images, named_masks = _by_name(image_files), _by_name(mask_files)
    names = list(named_images) if file_list is None else _listed(file_list, image_files, image_root)
    paths = [_only(named_images[name], image_root, "image") for name in names]
    skipped = files_to_skip(image_root, paths, skip_broken=skip_broken, exclude=exclude)
    kept = [(name, path) for name, path in zip(names, paths, strict=True) if path not in skipped]
    pairs = [(path, _only(named_masks[name], mask_root, "mask")) for name, path in kept if name in named_masks]
    if (unpaired := [path for name, path in kept if name not in named_masks]) and not (skip_unpaired and pairs):
        raise FileNotFoundError(
            f"{len(unpaired)} of the {len(kept)} images under {image_root} have no mask under {mask_root}: "
            f"{abbreviate(unpaired)}. The masks there are named like {next(iter(mask_files), None)}. If the names "
            "differ, pass image_suffix= and mask_suffix=. To leave images out, pass file_list or skip_unpaired=True."
        )
    skipped.update(dict.fromkeys(unpaired, "it has no mask"))
    if skip_broken:
        broken = files_to_skip(mask_root, [mask for _, mask in pairs], skip_broken=True, exclude=())
        skipped.update((path, f"its mask is broken: {broken[mask]}") for path, mask in pairs if mask in broken)
    if not (pairs := [pair for pair in pairs if pair[0] not in skipped]):
        raise ValueError(f"None of the images under {image_root} is left. Check file_list, exclude and the suffixes.")
    return SegmentationReader(image_root, mask_root, pairs, spec, skipped)


class SegmentationReader(ImageFileReader):
    """Made by `readers.segmentation`.

    Attributes:
        skipped: The path of each image that was left out, with the reason.
    """

    def __init__(
        self, images: Path, masks: Path, pairs: list[tuple[str, str]], spec: MaskSpec, skipped: dict[str, str]
    ) -> None:
        self._images, self._masks, self._pairs, self._specs, self.skipped = images, masks, pairs, (spec,), skipped

    def __len__(self) -> int:
        return len(self._pairs)

    def unread_sample(self, index: int) -> Sample:
        image, mask = self._files(index)
        return {"image": UnreadFile(image), "mask": UnreadFile(mask).read(), SPECS: self._specs}

    def sample_name(self, index: int) -> str:
        """The paths of a sample's files."""
        return " with ".join(self._files(index))

    def fingerprint(self) -> Fingerprint:
        return {"files": listing_digest(map(to_nfc, pair) for pair in self._pairs)}

    def _files(self, index: int) -> tuple[str, str]:
        image, mask = self._pairs[index]
        return os.path.join(self._images, image), os.path.join(self._masks, mask)


def _files(root: Path, kind: str, suffix: str) -> dict[str, str]:
    """The name of each file that has the suffix, by its path."""
    if not isinstance(suffix, str):
        raise TypeError(f"{kind}_suffix={suffix!r} is not a string. Pass the end of the files' names.")
    found = [path.removeprefix("./") for path in images_under(str(root), ".", ())]
    names: dict[str, str] = {}
    for path in found:
        for ending in (os.path.splitext(path)[0], path):
            if ending.endswith(suffix):
                names.setdefault(path, to_nfc(ending.removesuffix(suffix)))
    if not names:
        what = f"only files such as {found[0]}, and none with {kind}_suffix={suffix!r}" if found else "no image files"
        raise FileNotFoundError(f"{root} has {what}. Pass the folder of the {kind}s, and the end of their names.")
    return names


def _by_name(files: dict[str, str]) -> dict[str, list[str]]:
    paths: dict[str, list[str]] = {}
    for path, name in files.items():
        paths.setdefault(name, []).append(path)
    return paths


def _only(paths: list[str], root: Path, kind: str) -> str:
    if len(paths) > 1:
        raise ValueError(f"Under {root}, {abbreviate(paths)} have one name. Choose an ending with {kind}_suffix=.")
    return paths[0]


def _listed(file_list: PathLike | Iterable[str], files: dict[str, str], root: Path) -> list[str]:
    """An entry is a name, or the path of its image."""
    is_file = isinstance(file_list, str | os.PathLike)
    lines = read_text(file_list).splitlines() if isinstance(file_list, str | os.PathLike) else map(str, file_list)
    entries = [to_nfc(entry.replace("\\", "/").removeprefix("./")) for line in lines if (entry := line.strip())]
    known = {**{to_nfc(path): name for path, name in files.items()}, **{name: name for name in files.values()}}
    if missing := [repr(entry) for entry in entries if entry not in known]:
        raise FileNotFoundError(
            f"{len(missing)} of the {len(entries)} names in {file_list if is_file else 'file_list'} have no image "
            f"under {root}: {abbreviate(missing)}. List one name on each line, such as {next(iter(known.values()))}."
        )
    return [known[entry] for entry in entries]
