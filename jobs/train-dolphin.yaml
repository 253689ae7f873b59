# The dolphin paper's detector (6.1 and Table 2). Give it yolo11l.pt as --model, and `run` this file too.
train:
  architecture: yolo11l
  image_size: 640
  epochs: 17
  batch_size: 32
  seed: 42
  positive_ratio: 0
  optimizer: adamw
  learning_rate: 0.002
  cosine_decay: true
  mosaic: 0
  flip_across: 0.1
  flip_down: 0.1
  hue: 0.1
  brightness: 0.1
detect:
  min_score: 0.5
  nms_iou: 0.3
