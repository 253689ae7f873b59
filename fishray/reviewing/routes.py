"""HTTP routes. Requests identify sequences, steps and tracks, and never contain a file path."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from fishray.auditing.api import audit_counts
from fishray.auditing.sample import list_audit_frames, skip_audit_frame
from fishray.corrections.reviewed_labels import refresh_labels
from fishray.errors import FishrayError, UsageError
from fishray.results.edit_log import EditConflictError
from fishray.results.store import Results
from fishray.reviewing.assistant import LabellingAssistant
from fishray.reviewing.auth import AuthMiddleware
from fishray.reviewing.campaign import Campaign
from fishray.reviewing.frame_cache import DecoderPool
from fishray.reviewing.preview import preview_counts
from fishray.reviewing.questions import build_question
from fishray.reviewing.refresher import TableRefresher
from fishray.reviewing.requests import (
    AuditRequest,
    CancelRequest,
    EditRequest,
    FollowRequest,
    FrameReference,
    QueueRequest,
    SegmentRequest,
)
from fishray.reviewing.responses import build_box_layers, build_layout
from fishray.reviewing.sequence_cache import SequenceCache
from fishray.reviewing.species_routes import build_species_router

IndexParameter = Annotated[int, Query(ge=0, lt=2**31)]
StepCountParameter = Annotated[int, Query(ge=1, le=512)]


def build_app(results: Results, refresher: TableRefresher, token: str | None) -> ASGIApp:
    app, cache = FastAPI(openapi_url=None), SequenceCache(results)
    campaign = Campaign(cache)
    app.include_router(_build_data_router(cache, campaign, refresher), prefix="/api")
    app.include_router(_build_campaign_router(campaign, refresher), prefix="/api")
    app.include_router(_build_audit_router(cache), prefix="/api")
    app.include_router(_build_assistant_router(cache), prefix="/api")
    app.include_router(build_species_router(results, refresher), prefix="/api")
    app.include_router(_build_image_router(cache, refresher), prefix="/api")
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    for error_type in (FishrayError, OSError, EditConflictError, RequestValidationError):
        app.add_exception_handler(error_type, _handle_error)
    return AuthMiddleware(app, token)


def _build_data_router(cache: SequenceCache, campaign: Campaign, refresher: TableRefresher) -> APIRouter:
    """Handlers return a `JSONResponse` to bypass FastAPI's encoder, which costs more than building a large body."""
    router = APIRouter()

    @router.get("/layout")
    def get_layout(sequence: str) -> Response:
        entry = cache.load_sequence(sequence)
        return JSONResponse(build_layout(entry.sequence, entry.deployment_rows) | {"isCounted": entry.is_counted})

    @router.get("/revision")
    def get_revision(sequence: str) -> Response:
        return JSONResponse({"revision": cache.load_sequence(sequence).sequence.revision})

    @router.get("/overview")
    def get_overview(sequence: str) -> Response:
        return JSONResponse(cache.get_sequence(sequence).overview)

    @router.get("/boxes")
    def get_boxes(sequence: str, start: IndexParameter, steps: StepCountParameter) -> Response:
        return JSONResponse(build_box_layers(cache.get_sequence(sequence).sequence, start, start + steps))

    @router.post("/edits")
    def post_edit(request: EditRequest) -> Response:
        before = cache.get_sequence(request.sequence)
        entry, result = cache.apply_edit(request)
        refresher.record_edit()
        campaign.record_edit(entry)
        counts = preview_counts(before, entry) if before.sequence.revision == request.revision else None
        return JSONResponse(result._asdict() | {"revision": entry.sequence.revision, "counts": counts})

    return router


def _build_campaign_router(campaign: Campaign, refresher: TableRefresher) -> APIRouter:
    router = APIRouter()

    @router.get("/deployments")
    def get_deployments() -> Response:
        freshness = {"isPending": refresher.is_pending, "staleReason": refresher.stale_reason}
        listing = campaign.list_deployments()
        refresher.request_refresh()
        return JSONResponse(listing | freshness)

    @router.post("/queue")
    def post_queue(request: QueueRequest) -> Response:
        refresher.reset_idle_timer()
        return JSONResponse(campaign.get_questions(request))

    return router


def _build_audit_router(cache: SequenceCache) -> APIRouter:
    router, results = APIRouter(), cache.results

    @router.get("/question")
    def get_question(sequence: str, video: str, frame: IndexParameter) -> Response:
        return JSONResponse(build_question(cache.load_sequence(sequence), video, frame))

    @router.get("/audit/frames")
    def get_audit_frames() -> Response:
        refresh_labels(results, cache.get_snapshot().videos)
        return JSONResponse({"frames": list(map(asdict, list_audit_frames(results)))})

    @router.get("/audit/estimates")
    def get_audit_estimates() -> Response:
        audit = audit_counts(results.root.url)
        return JSONResponse({"estimates": list(map(asdict, audit.estimates)), "warnings": audit.warnings})

    @router.post("/audit/sample")
    def post_audit_sample(request: AuditRequest) -> Response:
        return JSONResponse({"frames": audit_counts(results.root.url, request.sample).sampled_frame_count})

    @router.post("/audit/skip")
    def post_audit_skip(request: FrameReference) -> Response:
        skip_audit_frame(results, request.video, request.frame)
        return JSONResponse({})

    return router


def _build_assistant_router(cache: SequenceCache) -> APIRouter:
    router, assistant = APIRouter(), LabellingAssistant(cache.results)

    @router.post("/segment")
    def post_segment(request: SegmentRequest) -> Response:
        sequence = cache.get_sequence(request.sequence).sequence
        return JSONResponse({"box": assistant.segment_point(sequence, request.step, request.point)})

    @router.post("/follow")
    def post_follow(request: FollowRequest) -> Response:
        sequence = cache.get_sequence(request.sequence).sequence
        return JSONResponse(assistant.start_job(sequence, request.track, request.step).to_json())

    @router.get("/follow")
    def get_follow(job: str) -> Response:
        return JSONResponse(assistant.get_job(job).to_json())

    @router.post("/follow/cancel")
    def post_cancel(request: CancelRequest) -> Response:
        assistant.get_job(request.job).cancel_event.set()
        return JSONResponse({})

    return router


def _build_image_router(cache: SequenceCache, refresher: TableRefresher) -> APIRouter:
    router, player, gallery = APIRouter(), DecoderPool(cache.results), DecoderPool(cache.results)

    @router.get("/frame")
    def get_frame(sequence: str, step: IndexParameter, width: Annotated[int, Query(ge=64)] = 1920) -> Response:
        refresher.reset_idle_timer()
        return Response(
            player.encode_frame(cache.get_sequence(sequence).sequence, step, width), media_type="image/jpeg"
        )

    @router.get("/crop")
    def get_crop(sequence: str, track: IndexParameter) -> Response:
        refresher.reset_idle_timer()
        return Response(gallery.encode_crop(cache.get_sequence(sequence).sequence, track), media_type="image/jpeg")

    return router


def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, EditConflictError):
        return JSONResponse({"error": "the sequence was edited elsewhere, so this edit was rejected"}, 409)
    if isinstance(error, RequestValidationError):
        messages = (f"{item['loc'][-1]}: {item['msg'].removeprefix('Value error, ')}" for item in error.errors()[:3])
        return JSONResponse({"error": "; ".join(messages)}, 400)
    return JSONResponse({"error": str(error)}, 400 if isinstance(error, UsageError) else 503)
