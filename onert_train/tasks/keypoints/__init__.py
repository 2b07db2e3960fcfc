"""Keypoint estimation: with a YOLO for poses, with heat maps, or with direct coordinates."""
