"""ASGI middleware, one concern each. `app.py` composes a stack for each route.

A middleware rejects a request by raising `HTTPError`, which `ErrorMiddleware` turns into a response. One that
has nothing to await returns the next application's awaitable, which saves a coroutine for each request.
"""
