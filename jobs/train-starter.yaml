# The first stage of the starters' recipe; fishray/detector/starter/README.md gives the commands.
train:
  architecture: fishdet-xr-mobile
  image_size: 448
  epochs: 15
  batch_size: 16
  positive_ratio: 5
  window_px: 256
  optimizer: muon
  learning_rate: 0.008
  frozen_layers: 3
  keep: best
