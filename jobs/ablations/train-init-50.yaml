# Table 5: the Omni-Kernel block on half of the channels.
train: {architecture: sfp-afpn-init-s-50, image_size: 640, positive_ratio: 0}
