"""The HTTP server, on Starlette and uvicorn. Start at `app.py`; wire formats are in `protocols`."""
