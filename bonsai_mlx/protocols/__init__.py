"""The wire formats of OpenAI's and Anthropic's APIs, shared by the server and batch jobs.

Nothing here reads or writes HTTP. Start at `request.py`.
"""
