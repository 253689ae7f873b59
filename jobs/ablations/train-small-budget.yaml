# About twelve minutes on one core, from random weights. Add `--model yolo11n` for the other side.
train:
  architecture: fishdet-xr-n
  image_size: 352
  epochs: 3
  batch_size: 16
  positive_ratio: 5
  window_px: 192
  optimizer: muon
  learning_rate: 0.008
  threads: 1
