# The fish paper's Table 8, the least IoU for a recovery: fishray tune RESULTS --out DIR --config jobs/tune-slr.yaml
tracker: slr
tune:
  search: grid
  space:
    recovery_min_iou: [0.575, 0.6, 0.625, 0.65]
