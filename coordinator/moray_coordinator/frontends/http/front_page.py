"""GET /, for a person who has opened the address, and for commands that were given it."""

from aiohttp import web

from moray_coordinator import __version__
from moray_coordinator.frontends.http.body import COORDINATOR
from moray_coordinator.frontends.http.writing import json_response

_PLACES = {
    "openai_api": "/v1",
    "models": "/v1/models",
    "openapi": "/openapi.json",
    "health": "/health",
    "metrics": "/metrics",
}


def front_page_route(root_path: str) -> web.RouteDef:
    async def front_page(call: web.Request) -> web.Response:
        """Says what this is, and where its APIs are."""
        about = {"name": "Moray", "about": "An inference server for language models", "version": __version__}
        places = {name: root_path + path for name, path in _PLACES.items()}
        return json_response(about | places | {"grpc_port": call.app[COORDINATOR].grpc_port})

    return web.get("/", front_page)
