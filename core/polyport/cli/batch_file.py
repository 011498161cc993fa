"""Batch files: JSON Lines in, and the same rows out with their results."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from polyport.errors import RequestError
from polyport.results import CompletionOutput, RequestOutput
from polyport.sampling_params import SamplingParams

Row = dict[str, Any]
_INPUT_KINDS = {"prompt": str, "messages": list, "prompt_token_ids": list}
_RESULT_FIELDS = ("text", "finish_reason", "prompt_tokens", "completion_tokens")


def row_error(file: Path, line: int, problem: object) -> RequestError:
    return RequestError(f"{file}, line {line}: {problem}")


def read_rows(file: Path) -> dict[int, Row]:
    """By line number. Blank lines are passed over."""
    try:
        lines = file.read_bytes().splitlines()
    except OSError as error:
        raise RequestError(f"cannot read {file}: {error.strerror}") from error
    rows = {}
    for number, line in enumerate(lines, 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                rows[number] = _checked(json.loads(text))
        except UnicodeDecodeError as error:
            raise row_error(file, number, "not UTF-8: save the file in that encoding") from error
        except json.JSONDecodeError as error:
            raise row_error(file, number, f"not valid JSON at column {error.colno}: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise row_error(file, number, error) from error
    return rows


def _checked(row: Any) -> Row:
    given = [key for key in _INPUT_KINDS if row.get(key) is not None] if isinstance(row, dict) else []
    if len(given) != 1:
        raise ValueError(f"a row must be a JSON object with exactly one of {', '.join(_INPUT_KINDS)}")
    if not isinstance(row[given[0]], _INPUT_KINDS[given[0]]):
        raise ValueError(f"{given[0]} must be a {'string' if given[0] == 'prompt' else 'list'}")
    if given == ["messages"] and row.get("multi_modal_data"):
        raise ValueError("messages hold their images as image_url parts, not in multi_modal_data")
    if setting := next((each.name for each in fields(SamplingParams) if each.name in row), None):
        raise ValueError(f"{setting} cannot be set for one row: use the flag --{setting.replace('_', '-')}")
    if taken := next((key for key in (*_RESULT_FIELDS, "token_ids") if key in row), None):
        raise ValueError(f"the result would overwrite this row's own {taken}: rename that field")
    return row


def result_row(row: Row, result: RequestOutput, output: CompletionOutput) -> Row:
    counts = len(result.prompt_token_ids), len(output.token_ids)
    added: Row = dict(zip(_RESULT_FIELDS, (output.text, output.finish_reason, *counts), strict=True))
    if output.finish_reason == "error":
        added["stop_reason"] = output.stop_reason
    for name, positions in (("logprobs", output.logprobs), ("prompt_logprobs", result.prompt_logprobs)):
        if positions is not None:
            added[name] = [each and {token: asdict(entry) for token, entry in each.items()} for each in positions]
    if output.logprobs is not None or "prompt_token_ids" in row:
        added["token_ids"] = output.token_ids
    return row | added
