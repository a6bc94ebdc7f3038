"""Signs a browser in and out. Signing in keeps an API key in a cookie, which opens every route that only reads."""

import re

from flask import Response, g, redirect, request, url_for
from werkzeug.wrappers import Response as Redirect

from lumen_api.access.guard import KEY_COOKIE, gate, needs
from lumen_api.explorer.blueprint import link, render_page, routes
from lumen_api.http.errors import UnauthorizedError

# A second slash or a backslash would make a browser take the rest for another host.
_LOCAL_URL = re.compile(r"/(?![/\\])[!-~]*")


def page_after_sign_in() -> str:
    """Returns the URL to go to once the visitor has signed in, which is the page that they asked for."""
    is_sign_in = request.endpoint in ("explorer.sign_in_form", "explorer.sign_in")
    asked = request.values.get("next", "") if is_sign_in else link({"after": request.args.get("after")})
    return asked if _LOCAL_URL.fullmatch(asked) else url_for("explorer.home")


def is_signed_in() -> bool:
    return KEY_COOKIE in request.cookies and not _has_unusable_cookie()


routes.add_app_template_global(page_after_sign_in)
routes.add_app_template_global(is_signed_in)


def _has_unusable_cookie() -> bool:
    """Returns whether the request has the cookie, and its key was looked up and found expired, revoked or unknown."""
    return (
        g.get("key", True) is None
        and KEY_COOKIE in request.cookies
        and gate().key_of(request.cookies[KEY_COOKIE]) is None
    )


@routes.after_app_request
def forget_unusable_key(response: Response) -> Response:
    if "HTTP_COOKIE" in request.environ and response.status_code < 500 and _has_unusable_cookie():
        response.delete_cookie(KEY_COOKIE)
    return response


@routes.get("/explorer/key")
@needs("nothing")
def sign_in_form() -> str:
    return render_page("error", error=UnauthorizedError("sign in with an API key"))


@routes.post("/explorer/key")
@needs("nothing")
def sign_in() -> Redirect:
    text = request.form.get("key", "").strip()
    if gate().key_of(text) is None:
        gate().count_keyless()
        raise UnauthorizedError("that key is unknown, expired or revoked")
    response = redirect(page_after_sign_in(), 303)
    response.set_cookie(KEY_COOKIE, text, httponly=True, samesite="Strict", secure=request.is_secure)
    return response


@routes.post("/explorer/sign-out")
@needs("nothing")
def sign_out() -> Redirect:
    response = redirect(url_for(".home"), 303)
    response.delete_cookie(KEY_COOKIE)
    return response
