"""Annotation formats of image datasets: Pascal VOC, YOLO, COCO, CVAT, LabelMe and masks."""
