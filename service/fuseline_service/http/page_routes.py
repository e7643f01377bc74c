"""The pages for people: the viewer at /, and the API's at /docs. Neither asks another host."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:;"
        " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}
# The browser then refuses to parse any string as markup. Swagger UI needs to, for Markdown.
_ONLY_TEXT = "; require-trusted-types-for 'script'; trusted-types 'none'"


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    ours = StaticFiles(directory=Path(__file__).parents[1] / "viewer")
    swagger = StaticFiles(directory=str(files("fastapi_offline") / "static"))

    async def serve(folder: StaticFiles, path: str, request: Request) -> Response:
        response = await folder.get_response(path, request.scope)
        response.headers.update(_HEADERS)
        if path == "index.html":
            response.headers["Content-Security-Policy"] += _ONLY_TEXT
        return response

    @router.api_route("/", methods=["GET", "HEAD"])
    async def viewer(request: Request) -> Response:
        return await serve(ours, "index.html", request)

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def docs(request: Request) -> Response:
        return await serve(ours, "docs.html", request)

    @router.get("/viewer/swagger/{name}")
    async def swagger_file(name: str, request: Request) -> Response:
        return await serve(swagger, name, request)

    @router.get("/viewer/{path:path}")
    async def viewer_file(path: str, request: Request) -> Response:
        return await serve(ours, path, request)

    return router
