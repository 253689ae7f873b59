# Adapts a trained model to a new camera or site, in minutes on a CPU.
train:
  image_size: 512
  epochs: 12
  min_epoch_steps: 20
  batch_size: 16
  positive_ratio: 5
  window_px: 256
  optimizer: muon
  learning_rate: 0.003
  frozen_layers: 3
