# The dolphin paper's ResNet50-mid (6.2.3), for both `fishray reid crops` and `fishray reid train`.
# It starts from timm's ResNet-50, which is downloaded on first use.
reid:
  crops: {min_side_px: 64, min_images: 10}
  train:
    model: resnet50-mid
    embedding_size: null
    width_px: 128
    height_px: 256
    epochs: 100
    batch_size: 32
    learning_rate: 0.0003
    step_epochs: 20
    weight_decay: 0.0004
