"""The wire formats of OpenAI's and Anthropic's APIs, with no HTTP."""
