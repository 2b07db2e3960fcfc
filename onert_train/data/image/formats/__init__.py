"""Annotation formats of image datasets: Pascal VOC, YOLO, COCO and segmentation masks."""
