# For a large archive: fishray run VIDEOS --out RESULTS --model MODEL --config jobs/nightly.yaml
detect:
  fps: 5  # a sixth of the detection cost at 30 fps; sparser sampling can only lower MaxN
