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

/** Swagger UI would put the key, which may be the admin key, in the command that it offers to copy. */
function curlWithoutKey(Curl, { React }) {
  const hide = (value, name) => (/^authorization$/i.test(name) ? "Bearer YOUR_KEY" : value);
  return (props) => {
    const request = props.request.update("headers", (headers) => headers?.map(hide));
    return React.createElement(Curl, { ...props, request });
  };
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#docs",
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null,
  requestInterceptor: withoutBlankParts,
  plugins: [() => ({ wrapComponents: { curl: curlWithoutKey } })],
});
