"""The text routes, in the forms of OpenAI, Cohere, Jina and text-embeddings-inference."""
