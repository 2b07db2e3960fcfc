"""Object detection with SSD, MediaPipe and YOLO models.

Inside this package a box is (top, left, bottom, right), relative to the image: from 0 to 1.
"""
