"""The whole-sequence linker: joins tracklets in rounds of decreasing certainty. docs/tracking.md explains the method.

Each round solves the assignment of ends to starts, accepts the links that meet the round's limits, and re-estimates
the model from all assigned links. Using only the accepted links would bias the estimated speed downward.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Mask, Records
from fishray.tracking.assignment import NONE, select_edges
from fishray.tracking.columns import SequenceDetections, Tracks
from fishray.tracking.linking.appearance import AppearanceModel
from fishray.tracking.linking.birth_death import (
    BirthDeathRates,
    Population,
    count_interior_endpoints,
    estimate_population,
    estimate_rates,
    is_in_interior,
)
from fishray.tracking.linking.boxes import LinkerInput, build_linker_input, find_neighbours, find_usable_rows
from fishray.tracking.linking.candidates import SEARCH_CONFIG, find_candidates
from fishray.tracking.linking.completion import complete_tracks
from fishray.tracking.linking.endpoints import compute_endpoints
from fishray.tracking.linking.motion import MotionModel, estimate_motion
from fishray.tracking.linking.tracklet_scores import BoxEvidence, compute_evidence, score_link_consistency
from fishray.tracking.linking.tracklets import Links, Tracklets, build_seed_links
from fishray.tracking.settings import LinkerSettings

MIN_ANIMAL_PROBABILITY = 0.3  # less probable tracklets are excluded from motion and appearance estimation
MIN_TRACK_LOG_ODDS = 1.0
TIME_TOLERANCE_S = 1e-3
TRIM_S = 0.1
MIN_TRIM_MULTIPLE = 5  # a tracklet is trimmed only if it has this many boxes and lasts this many times TRIM_S
LOG_ODDS_PER_INTERIOR_ENDPOINT = -1.25  # animals mostly enter and leave at the border; clutter appears anywhere


class LinkingRound(NamedTuple):
    max_gap_s: float  # the longest gap that is accepted
    horizon_s: float  # longer gaps, up to this, compete for the same endpoints
    min_margin: float  # the log odds by which an accepted link must exceed each alternative, including no link
    updates_motion: bool


FRAME_ROUNDS = (LinkingRound(0.0, 0.07, 5.0, True), LinkingRound(0.0, 0.2, 4.0, True))
GAP_ROUNDS = (
    LinkingRound(0.1, 0.3, 2.0, False),
    LinkingRound(0.1, 0.3, -math.inf, False),
    LinkingRound(0.5, 1.0, -math.inf, False),
)
LAST_ROUND = LinkingRound(math.inf, math.inf, -math.inf, False)


def link_tracks(
    detections: SequenceDetections, online: Tracks, settings: LinkerSettings, with_reid: bool = False
) -> Tracks:
    """Return one track per animal, from the `online` tracker's unambiguous links and from all detections."""
    rows = find_usable_rows(detections, settings.min_box_score)
    if len(rows) == 0:
        return Tracks.make_empty()
    inputs = build_linker_input(detections, rows)
    neighbours = find_neighbours(inputs, settings.min_track_score)
    evidence = compute_evidence(inputs, neighbours, settings.min_track_score)
    animal_boxes = np.flatnonzero(evidence.is_confident & evidence.is_distinct)
    if len(animal_boxes) == 0:
        return Tracks.make_empty()
    population = estimate_population(inputs, neighbours, animal_boxes)
    seeds = build_seed_links(inputs, detections, online, neighbours, evidence.is_distinct)
    appearance = AppearanceModel.from_boxes(inputs, detections.require_embeddings(), settings) if with_reid else None
    tracklets, motion = _join_tracklets(inputs, evidence, population, appearance, seeds, settings)
    animals = _select_animals(inputs, tracklets, evidence)
    return complete_tracks(inputs, animals, motion) if len(animals) else Tracks.make_empty()


def _join_tracklets(
    inputs: LinkerInput,
    evidence: BoxEvidence,
    population: Population,
    appearance: AppearanceModel | None,
    seeds: Links,
    settings: LinkerSettings,
) -> tuple[Tracklets, MotionModel]:
    tracklets = seeds.build_tracklets()
    probabilities = evidence.compute_probabilities(tracklets)
    motion = estimate_motion(inputs, tracklets, probabilities > MIN_ANIMAL_PROBABILITY)
    rates = estimate_rates(inputs, tracklets, probabilities)
    joiner = _Joiner(inputs, evidence, population, appearance, settings, seeds, tracklets, motion, rates)
    for linking_round in FRAME_ROUNDS:
        joiner.run_round(linking_round)
    # Low-score boxes may link consecutive frames, but must not anchor a link across a gap.
    joiner.deactivate_boxes(_find_weak_ends(joiner.tracklets, evidence.is_anchor))
    for linking_round in GAP_ROUNDS:
        joiner.run_round(linking_round)
    # The remaining breaks are often at an inaccurate box, or where two tracklets overlap by a few frames.
    joiner.deactivate_boxes(_find_interior_ends(inputs, joiner.tracklets))
    joiner.run_round(LAST_ROUND)
    return joiner.links.restore_tracklets(), joiner.motion


@dataclass
class _Joiner:
    inputs: LinkerInput
    evidence: BoxEvidence
    population: Population
    appearance: AppearanceModel | None
    settings: LinkerSettings
    links: Links
    tracklets: Tracklets
    motion: MotionModel
    rates: BirthDeathRates

    def run_round(self, linking_round: LinkingRound) -> None:
        edges = self._find_candidates(linking_round.horizon_s)
        if linking_round not in FRAME_ROUNDS:
            edges["weight"] += score_link_consistency(
                self.inputs, self.tracklets, edges, self.settings.score_odds_ratio
            )
            edges = edges[edges["weight"] > 0]
        ends, starts = self.tracklets.last_boxes[edges["row"]], self.tracklets.first_boxes[edges["column"]]
        is_assigned = select_edges(edges)
        if linking_round is not LAST_ROUND:
            tentative = self.links.add_links(ends[is_assigned], starts[is_assigned]).build_tracklets()
            self._update_model(tentative, linking_round.updates_motion)
        gap_s = self.inputs.timeline.times_s[self.inputs.steps[starts] - 1] - self.inputs.get_times_s(ends)
        is_accepted = is_assigned & (gap_s <= linking_round.max_gap_s + TIME_TOLERANCE_S)
        if math.isfinite(linking_round.min_margin):
            is_accepted &= _compute_margins(edges, len(self.tracklets)) > linking_round.min_margin
        self._set_links(self.links.add_links(ends[is_accepted], starts[is_accepted]))

    def deactivate_boxes(self, boxes: Indices) -> None:
        self._set_links(self.links.deactivate_boxes(boxes))

    def _set_links(self, links: Links) -> None:
        self.links, self.tracklets = links, links.build_tracklets()

    def _update_model(self, tentative: Tracklets, updates_motion: bool) -> None:
        probabilities = self.evidence.compute_probabilities(tentative)
        self.rates = estimate_rates(self.inputs, tentative, probabilities)
        if updates_motion:
            self.motion = estimate_motion(self.inputs, tentative, probabilities > MIN_ANIMAL_PROBABILITY)

    def _find_candidates(self, horizon_s: float) -> Records:
        probabilities = self.evidence.compute_probabilities(self.tracklets)
        is_animal = probabilities > MIN_ANIMAL_PROBABILITY
        scorer = self.appearance.build_scorer(self.tracklets, is_animal) if self.appearance else None
        if scorer is None:
            return self._find_motion_candidates(horizon_s, probabilities, 0.0)
        edges = self._find_motion_candidates(horizon_s, probabilities, scorer.max_log_odds)
        edges["weight"] += scorer.score_edges(edges) - scorer.max_log_odds
        return edges[edges["weight"] > 0]

    def _find_motion_candidates(self, horizon_s: float, probabilities: Floats, extra_log_odds: float) -> Records:
        """`extra_log_odds` admits the links that only appearance can make probable."""
        inputs, max_gap_s = self.inputs, self.settings.max_gap_s + TIME_TOLERANCE_S
        ends = compute_endpoints(inputs, self.tracklets, self.motion, self.rates, probabilities, 1)
        starts = compute_endpoints(inputs, self.tracklets, self.motion, self.rates, probabilities, -1)
        config = np.zeros(1, SEARCH_CONFIG)[0]
        config["horizon_s"] = min(horizon_s + TIME_TOLERANCE_S, max_gap_s)
        config["max_span_s"] = max_gap_s + inputs.median_step_s
        config["miss_probability"] = self.rates.miss_probability
        config["bias"] = math.exp(self.settings.link_bias + extra_log_odds)
        return find_candidates(inputs, ends, starts, self.motion.dynamics, self.population, config)


def _compute_margins(edges: Records, tracklet_count: int) -> Floats:
    """Return each edge's weight minus that of the best other edge at either of its endpoints."""
    weights = np.ascontiguousarray(edges["weight"])
    sides = (np.ascontiguousarray(edges[field]) for field in ("row", "column"))
    return weights - np.maximum(*(_find_best_alternatives(side, weights, tracklet_count) for side in sides))


def _find_best_alternatives(endpoints: Indices, weights: Floats, endpoint_count: int) -> Floats:
    best, second, winners = np.zeros(endpoint_count), np.zeros(endpoint_count), np.full(endpoint_count, NONE)
    np.maximum.at(best, endpoints, weights)
    leading = np.flatnonzero(weights == best[endpoints])
    np.maximum.at(winners, endpoints[leading], leading)  # of tied edges, one wins and another is its alternative
    wins = winners[endpoints] == np.arange(len(endpoints))
    np.maximum.at(second, endpoints, np.where(wins, 0.0, weights))
    return np.where(wins, second[endpoints], best[endpoints])


def _find_weak_ends(tracklets: Tracklets, is_anchor: Mask) -> Indices:
    """Return the boxes before their tracklet's first anchor box, or after its last."""
    counts = np.concatenate([[0], np.cumsum(is_anchor[tracklets.members])])
    is_before_first = counts[1:] == tracklets.repeat_per_box(counts[tracklets.bounds[:-1]])
    is_after_last = counts[:-1] == tracklets.repeat_per_box(counts[tracklets.bounds[1:]])
    return tracklets.members[is_before_first | is_after_last]


def _find_interior_ends(inputs: LinkerInput, tracklets: Tracklets) -> Indices:
    """Return the outermost TRIM_S of long tracklets that start or end in the frame interior."""
    first_s, last_s = inputs.get_times_s(tracklets.first_boxes), inputs.get_times_s(tracklets.last_boxes)
    is_long = (last_s - first_s > MIN_TRIM_MULTIPLE * TRIM_S) & (tracklets.lengths >= MIN_TRIM_MULTIPLE)
    from_s = first_s + (TRIM_S - TIME_TOLERANCE_S) * (is_long & is_in_interior(inputs, tracklets.first_boxes))
    to_s = last_s - (TRIM_S - TIME_TOLERANCE_S) * (is_long & is_in_interior(inputs, tracklets.last_boxes))
    times_s = inputs.get_times_s(tracklets.members)
    return tracklets.members[(times_s < tracklets.repeat_per_box(from_s)) | (times_s > tracklets.repeat_per_box(to_s))]


def _select_animals(inputs: LinkerInput, tracklets: Tracklets, evidence: BoxEvidence) -> Tracklets:
    endpoint_log_odds = LOG_ODDS_PER_INTERIOR_ENDPOINT * count_interior_endpoints(inputs, tracklets)
    is_animal = evidence.score_tracklets(tracklets) + endpoint_log_odds > MIN_TRACK_LOG_ODDS
    return tracklets.select_subset(is_animal)
