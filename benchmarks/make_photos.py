"""Writes 200 JPEGs of ImageNet's usual 500 x 375, cut from scikit-learn's two sample photos, in a folder for each."""

import sys
from pathlib import Path

import cv2
import numpy as np
from sklearn.datasets import load_sample_images

HEIGHT, WIDTH = 375, 500


def main():
    rng = np.random.default_rng(0)
    for label, photo in enumerate(load_sample_images().images):
        folder = Path(sys.argv[1]) / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(100):
            top, left = rng.integers(photo.shape[0] - HEIGHT), rng.integers(photo.shape[1] - WIDTH)
            cv2.imwrite(str(folder / f"{number}.jpg"), photo[top : top + HEIGHT, left : left + WIDTH, ::-1])


if __name__ == "__main__":
    main()
