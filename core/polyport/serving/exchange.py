"""Running one request's job and sending its reply, for as long as the client is there."""

import asyncio

from starlette.types import Receive, Send

from polyport.errors import PolyportError
from polyport.remote.client import EngineClient
from polyport.serving.refusals import error_body
from polyport.serving.reply import DONE, Reply, event
from polyport.serving.threads import inline_if

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def exchange(engine: EngineClient, reply: Reply, receive: Receive, send: Send) -> None:
    """Nothing is sent before the first token, so that any error until then has its own status.

    Nothing queues for a slow reader: sending waits for the socket, and the next chunk takes all that came meanwhile.
    """
    job, has_started, is_last = reply.job, False, False
    engine.start(job)
    departure = asyncio.ensure_future(receive())  # after the body, only a disconnection can come
    departure.add_done_callback(lambda _: engine.abort(job))
    try:
        while not is_last:
            try:
                await job.changed()
                if departure.done():
                    return
                is_last, pieces = not job.unfinished, reply.take_pieces()
            except PolyportError as error:
                if not has_started:
                    raise
                is_last, data = True, event(error_body(error)) + DONE
            else:
                data = await inline_if(not reply.is_slow(pieces), reply.write, pieces, is_last)
            if not has_started:
                has_started, headers = True, _STREAM_HEADERS if reply.is_streamed else _json_headers(len(data))
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
        # By itself, since it waits for the buffer to drain: the request keeps its place in the queue until then.
        await send({"type": "http.response.body"})
    finally:
        departure.cancel()
        engine.abort(job)


def _json_headers(length: int) -> list[tuple[bytes, bytes]]:
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]
