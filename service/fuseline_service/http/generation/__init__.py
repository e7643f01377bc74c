"""OpenAI's routes for completions and chat, streamed or not."""
