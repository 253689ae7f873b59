# The dolphin paper's search, with its figures written out to be edited:
#   fishray tune RESULTS --out DIR --config jobs/tune.yaml
tracker: botsort
tune:
  search: ga
  population: 100
  generations: 10
  objective: {HOTA: 0.6, IDF1: 0.4}
  space:
    high_score: {low: 0.2, high: 0.8, grid: [0.25, 0.5, 0.75]}
    low_score: {low: 0.1, high: 0.5, grid: [0.1, 0.2]}
    new_track_score: {low: 0.2, high: 0.8, grid: [0.25, 0.5]}
    lost_lifetime_steps: {low: 10, high: 90, grid: [30, 60]}
    match_cost_limit: {low: 0.1, high: 1, grid: [0.8, 0.9]}  # the paper's range ends at 0.8, below its own grid
