"""Run by .venv-cohere: reranks with both of Cohere's clients, and prints the results as JSON."""

import json
import sys

import cohere

url, key, asked = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
answers = (
    cohere.Client(key, base_url=url).rerank(**asked, return_documents=True),
    cohere.ClientV2(key, base_url=url).rerank(**asked),
)
print(json.dumps([answer.dict()["results"] for answer in answers]))
