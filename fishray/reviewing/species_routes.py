"""The HTTP routes of the species screen."""

from typing import Annotated

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, ConfigDict, Field

from fishray.results.store import Results
from fishray.reviewing.refresher import TableRefresher
from fishray.reviewing.requests import ClassName, TrackId
from fishray.reviewing.species_session import SpeciesSession


class TracksRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    tracks: Annotated[list[tuple[str, TrackId]], Field(min_length=1)]  # (sequence, track)


class NameRequest(TracksRequest):
    class_name: ClassName | None  # None deletes the tracks


class RenameRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    old: ClassName
    new: ClassName


def build_species_router(results: Results, refresher: TableRefresher) -> APIRouter:
    router, session = APIRouter(prefix="/species"), SpeciesSession(results)

    @router.get("/suggestions")
    def get_suggestions(reload: bool = False) -> Response:
        refresher.reset_idle_timer()
        if reload and not session.load_campaign():
            return JSONResponse({"isEmbedded": False, "directory": results.root.url})
        return JSONResponse({"isEmbedded": True} | session.build_suggestions())

    @router.get("/tracks")
    def get_class_tracks(name: str | None = None) -> Response:
        refresher.reset_idle_timer()
        return JSONResponse({"groups": session.list_class_tracks(name)})

    @router.get("/crop")
    def get_crop(sequence: str, track: int) -> Response:
        return Response(session.read_thumbnail((sequence, track)), media_type="image/jpeg")

    @router.post("/names")
    def post_names(request: NameRequest) -> Response:
        try:
            return JSONResponse({"className": session.name_tracks(request.tracks, request.class_name)})
        finally:  # Some of the sequences may have been edited before an error.
            refresher.record_edit()

    @router.post("/undo")
    def post_undo() -> Response:
        try:
            return JSONResponse({"group": session.undo_naming()})
        finally:
            refresher.record_edit()

    @router.post("/skip")
    def post_skip(request: TracksRequest) -> Response:
        session.skip_tracks(request.tracks)
        return JSONResponse({})

    @router.post("/rename")
    def post_rename(request: RenameRequest) -> Response:
        name = session.rename_class(request.old, request.new)
        refresher.record_edit()
        return JSONResponse({"className": name})

    @router.post("/classifier")
    def post_classifier() -> Response:
        session.publish_classifier()
        refresher.record_edit()
        refresher.request_refresh()
        return JSONResponse({})

    return router
