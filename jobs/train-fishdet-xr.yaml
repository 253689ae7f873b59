# FishDet-XR as in the fish paper's 4.1.3: the last row of its Table 6. Give it yolo11s.pt as --model.
train:
  architecture: fishdet-xr-s
  image_size: 768
  positive_ratio: 2
  epochs: 100
  batch_size: 8
  seed: 28
