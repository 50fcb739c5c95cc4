"""/openapi.json, made from the routes' own declarations."""

import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

from aiohttp import web
from pydantic.json_schema import models_json_schema

from moray_coordinator import __version__
from moray_coordinator.frontends.http.writing import json_response


def openapi_route(routes: Sequence[Any], root_path: str) -> web.RouteDef:
    describe = functools.cache(lambda: _description(routes, root_path))

    async def openapi(call: web.Request) -> web.Response:
        return json_response(describe())

    return web.get("/openapi.json", openapi)


def _description(routes: Sequence[Any], root_path: str) -> dict[str, Any]:
    bodies = [route.handler.body for route in routes if hasattr(route.handler, "body")]
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = re.sub(r":[^}]*", "", route.path)
        operation: dict[str, Any] = {
            "summary": inspect.getdoc(route.handler) or "",
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {"200": {"description": "The reply"}, "default": {"description": "An error"}},
        }
        if body := getattr(route.handler, "body", None):
            content = {"application/json": {"schema": references[body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Moray", "version": __version__},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": schemas["$defs"]},
    }
