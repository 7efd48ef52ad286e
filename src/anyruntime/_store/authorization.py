"""Answer a registry's challenge, with Docker's login or with a token that is asked for it."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable

import httpx
from pydantic import BaseModel, ValidationError

from .._core.errors import printable
from .._images.settings import Login
from .documents import BadImage
from .web import Web, join_url, read_document

_CHALLENGE_PART = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')
_TOKEN = re.compile(r"[!-~]+")


class _Problem(BaseModel):
    code: str = ""
    message: str = ""


class _Reply(BaseModel):
    token: str | None = None
    access_token: str | None = None
    errors: list[_Problem] | None = None


async def _read_reply(response: httpx.Response) -> _Reply:
    try:
        return _Reply.model_validate_json(await read_document(response))
    except (ValidationError, BadImage):  # It is not quoted, as it may hold a token.
        return _Reply()


class Refusal(Exception):
    """A server answered with an error. `of_login` says that the login is what it refused."""

    def __init__(self, status: int, detail: str = "", of_login: bool = False) -> None:
        text = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
        super().__init__(f"{text} ({printable(detail, 300)})" if detail else text)
        self.status, self.of_login = status, of_login

    @classmethod
    async def of(cls, response: httpx.Response, of_login: bool = False) -> Refusal:
        problems = (await _read_reply(response)).errors or ()
        detail = "; ".join(problem.message or problem.code for problem in problems)
        return cls(response.status_code, detail, of_login)


def parse_challenges(headers: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the parameters of each scheme in WWW-Authenticate, with all names in lower case."""
    schemes: dict[str, dict[str, str]] = {}
    for header in headers:
        parameters: dict[str, str] = {}
        for part in _CHALLENGE_PART.finditer(header):
            name, quoted, bare = part.groups()
            if quoted is None and bare is None:
                parameters = schemes.setdefault(name.lower(), {})
            else:
                parameters[name.lower()] = bare or re.sub(r"\\(.)", r"\1", quoted or "")
    return schemes


def basic(login: Login | None) -> str | None:
    if not login or not login.username:
        return None
    return "Basic " + base64.b64encode(f"{login.username}:{login.secret}".encode()).decode()


async def bearer(
    web: Web, registry: httpx.URL, challenge: dict[str, str], repository: str, login: Login | None
) -> str:
    """Ask for a token that allows pulls from one repository, whatever else the challenge wants."""
    realm = join_url(registry, challenge.get("realm", ""))
    fields = {"scope": f"repository:{repository}:pull"}
    if service := challenge.get("service"):
        fields["service"] = service
    if login and not login.username:  # An identity token is OAuth 2's refresh token.
        grant = {"grant_type": "refresh_token", "refresh_token": login.secret}
        request = web.request(realm, {}, form={**fields, **grant, "client_id": "anyruntime"})
    else:
        request = web.request(realm.copy_merge_params(fields), {}, basic(login))
    async with request as response:
        if not response.is_success:
            rejected = response.status_code == 401 or (login and response.status_code in (400, 403))
            raise await Refusal.of(response, bool(rejected))
        reply = await _read_reply(response)
    if not _TOKEN.fullmatch(token := reply.token or reply.access_token or ""):
        raise BadImage(f"{realm.host} answered with no token", "Check the registry.")
    return f"Bearer {token}"
