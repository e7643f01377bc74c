// Starts Swagger UI, at /docs.

/** Swagger UI sends an empty part for each field left blank, and an upload refuses those. */
function withoutBlankParts(request) {
  if (request.body instanceof FormData) {
    const parts = [...request.body].filter(([, value]) => value !== "");
    request.body = new FormData();
    for (const part of parts) request.body.append(...part);
  }
  return request;
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#docs",
  deepLinking: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null,
  requestInterceptor: withoutBlankParts,
});
