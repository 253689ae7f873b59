# Tables 4 to 6: SFP-AFPN-XR.
train: {architecture: fishdet-xr-s, image_size: 640, positive_ratio: 0}
