"""Decoding and resampling, on which the image ops and readers are built. Internal; most of it imports OpenCV."""
