"""Errors, in OpenAI's shape and with its status codes."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from polyport.errors import EngineError, OutOfMemoryError, PolyportError, RequestError

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_LONGEST_MESSAGE = 2000


class Refusal(RequestError):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.detail, error.status_code)
        case EngineError() | OutOfMemoryError():
            return Refusal(str(error), 503)
        case PolyportError():
            return Refusal(str(error), code="context_length_exceeded" if "prompt is too long" in str(error) else None)
    return Refusal("the server failed: its log has the cause", 500)


def error_body(error: Exception) -> dict[str, Any]:
    refusal = as_refusal(error)
    message = str(refusal)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}


def error_response(error: Exception) -> Response:
    status = as_refusal(error).status
    return json_response(error_body(error), status, getattr(error, "headers", None) or _HEADERS.get(status))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")
