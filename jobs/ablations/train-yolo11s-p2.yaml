# Table 4: a fourth head, on P2.
train: {architecture: yolo11s-p2, image_size: 640, positive_ratio: 0}
