# Table 6: the larger input alone.
train: {architecture: fishdet-xr-s, image_size: 768, positive_ratio: 0}
