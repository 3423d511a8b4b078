"""An image as a window on its source, a size and flips, none of which is applied until the pixels are wanted."""

import math

import cv2
import numpy as np

from restrike.data.deferred import Deferred
from restrike.data.images.decoding import Jpeg, cropped
from restrike.data.images.extensions import Window
from restrike.data.images.resampling import DTYPES, resize, resize_window

_OPENCV_FLIPS = {(True, False): 0, (False, True): 1, (True, True): -1}
# OpenCV's warp has 16-bit coordinates.
_MAX_WARPED_SIDE = 32_000


class ImageView(Deferred):
    def __init__(
        self, source: Jpeg | np.ndarray, window: Window, size: tuple[int, int], reversed_axes: tuple[bool, bool]
    ) -> None:
        self._source, self._window, self._reversed_axes = source, window, reversed_axes
        self._resizes = size != window[2:]
        self.height, self.width = self._size = size
        self.shape, self.dtype = (*size, *source.shape[2:]), source.dtype

    @staticmethod
    def of(source: Jpeg | np.ndarray) -> "ImageView":
        height, width = source.shape[:2]
        return ImageView(source, (0, 0, height, width), (height, width), (False, False))

    @property
    def turned_in_place(self) -> bool:
        """Whether the source is a JPEG that its EXIF data turns or mirrors without a change of size."""
        source = self._source
        return (
            isinstance(source, Jpeg)
            and source.orientation > 1
            and (source.orientation < 5 or self.height == self.width)
        )

    def cropped(self, top: int, left: int, height: int, width: int) -> "ImageView":
        view = self._with_resize_applied()
        if view._reversed_axes[0]:
            top = view.height - top - height
        if view._reversed_axes[1]:
            left = view.width - left - width
        window = (view._window[0] + top, view._window[1] + left, height, width)
        return ImageView(view._source, window, (height, width), view._reversed_axes)

    def resized(self, height: int, width: int) -> "ImageView":
        if self.dtype not in DTYPES:
            raise TypeError(f"'image' is {self.dtype}. Convert it to one of {', '.join(map(str, DTYPES))}.")
        view = self._with_resize_applied()
        return ImageView(view._source, view._window, (height, width), view._reversed_axes)

    def flipped(self, axis: int) -> "ImageView":
        rows, columns = self._reversed_axes
        return ImageView(self._source, self._window, self._size, (rows ^ (axis == 0), columns ^ (axis == 1)))

    def pixels(self, out: np.ndarray | None = None) -> np.ndarray:
        """The result, which may share memory with the source. `out` is used only if a resize or flip is needed."""
        flip = _OPENCV_FLIPS.get(self._reversed_axes)
        pixels = self._unflipped(out if flip is None else None)
        if flip is not None and self.dtype in DTYPES:
            pixels = cv2.flip(pixels, flip, out)
        elif flip is not None:
            pixels = np.flip(pixels, tuple(axis for axis in (0, 1) if self._reversed_axes[axis]))
        return pixels if pixels.shape == self.shape else pixels.reshape(self.shape)  # OpenCV drops a lone channel.

    def write(self, out: np.ndarray) -> None:
        if (pixels := self.pixels(out)) is not out:
            out[...] = pixels

    def _with_resize_applied(self) -> "ImageView":
        """The same image with any pending resize carried out, so that a crop or another resize can follow."""
        if not self._resizes:
            return self
        pixels = self._unflipped(None).reshape(self.shape)
        return ImageView(pixels, (0, 0, *self._size), self._size, self._reversed_axes)

    def _unflipped(self, out: np.ndarray | None) -> np.ndarray:
        source, (_, _, height, width) = self._source, self._window
        if isinstance(source, Jpeg):
            reduction = source.max_reduction(min(height / self.height, width / self.width))
            if reduction > 1 and max(source.shape) < _MAX_WARPED_SIDE * reduction:
                return self._from_reduced(source, reduction, out)
            pixels = source.decode(window=self._window)
        else:
            pixels = cropped(source, self._window)
        return resize(pixels, self.height, self.width, out) if self._resizes else pixels

    def _from_reduced(self, source: Jpeg, reduction: int, out: np.ndarray | None) -> np.ndarray:
        top, left, height, width = (length / reduction for length in self._window)
        above, before = source.margins(reduction)
        top, left = top + above / reduction, left + before / reduction
        rows, columns = math.ceil(top + height) - int(top), math.ceil(left + width) - int(left)
        pixels = source.decode(reduction, (int(top), int(left), rows, columns))
        return resize_window(pixels, (top % 1, left % 1, height, width), self.height, self.width, out)
