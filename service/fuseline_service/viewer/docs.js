// Starts Swagger UI, at /docs.

/** Swagger UI sends a blank field as an empty part, and a file that was not chosen as text. */
function withoutBlankParts(request) {
  if (request.body instanceof FormData) {
    const isGiven = ([name, value]) =>
      ["name", "options"].includes(name) ? value : value instanceof File;
    const parts = [...request.body].filter(isGiven);
    request.body = new FormData();
    for (const part of parts) request.body.append(...part);
  }
  return request;
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#docs",
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null,
  requestInterceptor: withoutBlankParts,
});
