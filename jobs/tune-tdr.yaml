# The fish paper's Table 9, the weight of direction: fishray tune RESULTS --out DIR --config jobs/tune-tdr.yaml
tracker: slr-tdr
tune:
  search: grid
  space:
    tdr_weight: [0, 0.025, 0.04, 0.05, 0.06, 0.075, 0.1]  # 0 is the table's FishBoT-SLR row
