"""The API's routes. `ClientRouter` dispatches those of `client` and `ofrep`, and Litestar the others."""
