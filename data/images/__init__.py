"""Decoding and resampling, on which the image ops and readers are built. Internal, and it imports OpenCV."""
