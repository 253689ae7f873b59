// HTTP client for the review API.

/** `status` is the HTTP status code, or 0 for a network error. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const buildUrl = (route, parameters = {}) => `api/${route}?${new URLSearchParams(parameters)}`;

export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new ApiError("the server is not responding; is fishray review still running?", 0);
  });
  if (response.ok) return response;
  const isJson = response.headers.get("content-type") === "application/json";
  throw new ApiError(isJson ? (await response.json()).error : await response.text(), response.status);
}

export const getJson = async (route, parameters) => (await sendRequest(buildUrl(route, parameters))).json();

export async function postJson(route, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await sendRequest(buildUrl(route), options)).json();
}
