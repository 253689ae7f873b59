# A narrow OSNet on small crops, for animals seen from the side: minutes on a CPU.
reid:
  crops: {min_side_px: 16, min_images: 5}
  train:
    model: osnet
    osnet_width: 0.25
    width_px: 64
    height_px: 32
    epochs: 20
    learning_rate: 0.003
    step_epochs: 15
