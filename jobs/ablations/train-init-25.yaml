# Tables 4 and 5: the Omni-Kernel block on a quarter of the channels.
train: {architecture: sfp-afpn-init-s-25, image_size: 640, positive_ratio: 0}
