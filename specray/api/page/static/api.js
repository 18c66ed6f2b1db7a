// The page's requests. Paths are relative, so that they follow a route prefix.

const READ_TIMEOUT_MS = 10_000;
let key = "";

/** `status` is HTTP's, or 0 if the server gave none. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** The key stays in this variable, and is stored nowhere. */
export function setKey(value) {
  key = value;
}

export async function read(path) {
  const response = await request(path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
  return response.text().catch(unreachable);
}

/** Yields the chunks of a streamed reply, and throws unless it reaches its proper end. */
export async function* stream(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  for await (const line of lines(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ApiError(chunk.error.message);
    yield chunk;
  }
  throw new ApiError("The connection was lost before the answer ended.");
}

/** Ends early, without an error, if the connection breaks. */
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const parts = (unfinished + value).split("\n");
    unfinished = parts.pop();
    yield* parts;
  }
}

function unreachable() {
  throw new ApiError("The server cannot be reached.");
}

async function request(path, options) {
  const headers = new Headers({ "Content-Type": "application/json" });
  try {
    // Not Authorization, which a proxy in front may need for its own login.
    if (key) headers.set("X-Api-Key", key);
  } catch {
    throw new ApiError("The key has a character that a header cannot carry.", 401);
  }
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) throw new ApiError("The server refused this key.", 401);
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, response.status);
}
