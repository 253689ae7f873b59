"""Coverage and width of the audit's interval: python -m benchmarks.audit_coverage DATA [RESULTS ...]

Each RESULTS holds a model's tracks of DeepFish clips, as `benchmarks.starter.score` leaves them, and is only read.
The sets of `--sets` are imported and tracked first. The reviewer is simulated: every answer is the labelled count.
"""

import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import norm

import fishray
from benchmarks.tracking_sets import create_argument_parser, print_table
from fishray.auditing.estimates import AuditEstimator
from fishray.auditing.population import ClassValues, ModelCounts, Population
from fishray.auditing.sample import AuditSample, FrameKey, FrameSampler, VideoTotals, read_answers
from fishray.formats.yolo import read_labels


def read_deepfish_answers(data: Path, videos: list[ModelCounts]) -> dict[FrameKey, ClassValues]:
    answers = {}
    for item in videos:
        images = sorted((data / "deepfish/images" / Path(item.source.video.video_id).stem).glob("*.jpg"))
        for frame in item.frames.tolist():
            answers[item.source.key, frame] = {item.class_names[0]: len(read_labels(images[frame], 1).boxes)}
    return answers


def measure_coverage(name: str, results: Path, data: Path, sample_size: int, seed_count: int) -> list[str]:
    population = Population.from_results(fishray.Results(results))
    videos = population.read_model_counts(include_interpolated=True)
    keys = [(item.source.key, frame) for item in videos for frame in item.frames.tolist()]
    answers = read_answers(population, keys) or read_deepfish_answers(data, videos)
    counts, weights_s = [sum(answers[key].values()) for key in keys], np.concatenate([v.weights_s for v in videos])
    true_mean = np.average(counts, weights=weights_s)
    variance = np.cov(counts, aweights=weights_s) * (1 - sample_size / len(keys)) / sample_size
    simple_width = 2 * norm.ppf(0.975) * np.sqrt(variance)  # a simple random sample without a model
    totals = {item.source.key: VideoTotals.from_counts(item) for item in population.read_model_counts(False)}
    sampler, estimates = FrameSampler(videos, sample_size), []
    for seed in range(seed_count):
        sample = AuditSample(seed=seed, video_keys=list(totals), batches=[sampler.draw_batch(seed)])
        estimates += AuditEstimator(sample, answers, (), totals, videos[0].class_names).estimate_classes(totals)[:1]
    means, lows, highs = np.array(
        [(item.mean_count, item.mean_count_low, item.mean_count_high) for item in estimates]
    ).T
    return [
        name,
        f"{len(keys):,}",
        *(f"{value:.3f}" for value in (true_mean, estimates[0].model_mean_count, means.mean())),
        f"{np.mean((lows <= true_mean) & (true_mean <= highs)):.1%}",
        f"{np.mean(highs - lows):.3f}",
        f"{np.mean(highs - lows) / simple_width:.2f}",
    ]


def main() -> None:
    parser = create_argument_parser(__doc__, ["porpoises-simulated"])
    parser.add_argument("results", nargs="*", type=Path)
    parser.add_argument("--sample", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = {"/".join(path.parts[-2:]): path for path in arguments.results}
        for name in arguments.sets:
            paths[name] = Path(directory, name)
            fishray.import_mot(arguments.data / name, paths[name])
            fishray.track(paths[name])
        rows = [measure_coverage(*item, arguments.data, arguments.sample, arguments.seeds) for item in paths.items()]
    print_table(["Set", "Frames", "True mean", "Model", "Mean estimate", "Coverage", "Width", "Relative width"], rows)


if __name__ == "__main__":
    main()
