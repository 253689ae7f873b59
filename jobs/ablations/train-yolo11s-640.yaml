# The baseline of the fish paper's Tables 4 and 6 and Figure 11.
train: {architecture: yolo11s, image_size: 640, positive_ratio: 0}
