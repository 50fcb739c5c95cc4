"""The routes that generate nothing."""

from aiohttp import web

from moray_coordinator.errors import Unavailable
from moray_coordinator.frontends.openai.wire import COORDINATOR, describe_error, json_response

routes = web.RouteTableDef()


@routes.get("/health")
async def health(call: web.Request) -> web.Response:
    if call.app[COORDINATOR].pool.links:
        return web.Response()
    return json_response(describe_error(Unavailable("no replica is ready")), 503)


@routes.get("/metrics")
async def metrics(call: web.Request) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=call.app[COORDINATOR].metrics.render(), headers=headers)
