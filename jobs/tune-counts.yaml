# The default tracker, tuned for counting: fishray tune RESULTS --out DIR --config jobs/tune-counts.yaml
tracker: linked
tune:
  objective: {HOTA: 0.6, IDF1: 0.4, track_count_mae: 5}  # one animal too many or too few per sequence costs 5 points
