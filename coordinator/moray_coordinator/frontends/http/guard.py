"""What an HTTP call must pass before its route: where it comes from, and its key."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from moray_coordinator.frontends.access import KEY_REFUSAL, Access
from moray_coordinator.frontends.http.errors import error_response

_PROBES = ("/health", "/live")
_WITHOUT_KEY = ("/", "/metrics")


def make_guard(access: Access, root_path: str) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request.match_info.route.resource
        path = route.canonical if route else ""
        if _is_among(path, _PROBES, root_path):
            return await handler(request)
        if cause := access.browsers.refusal_of(request):
            return error_response(request, 403, cause)
        if (answer := access.browsers.preflight_answer(request)) is not None:
            return answer
        keys = request.headers.get("Authorization", ""), f"Bearer {request.headers.get('X-Api-Key', '')}"
        if any(map(access.admit, keys)) or _is_among(path, _WITHOUT_KEY, root_path):
            return await handler(request)
        refusal = error_response(request, 401, KEY_REFUSAL)
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return refusal

    return guard


def _is_among(path: str, paths: tuple[str, ...], root_path: str) -> bool:
    return path in paths or path.removeprefix(root_path) in paths
