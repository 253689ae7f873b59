# Table 6: the larger input and positive-prior sampling.
train: {architecture: yolo11s, image_size: 768, positive_ratio: 2}
