"""The engine for people and programs: an OpenAI-compatible server with its page, and a terminal chat."""
