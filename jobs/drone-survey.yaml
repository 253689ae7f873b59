# For animals that dive: fishray run FLIGHTS --out RESULTS --model MODEL --config jobs/drone-survey.yaml
detect:
  fps: 5
tracker:
  preset: linked
  linker:
    max_dive_s: 60  # about twice the longest usual dive, because a surfacing can be missed
