# Table 5: strips and SimAM on a quarter of the channels.
train: {architecture: fishdet-xr-s-25, image_size: 640, positive_ratio: 0}
