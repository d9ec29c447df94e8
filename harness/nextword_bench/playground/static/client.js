// Requests to the playground's server. A lost connection rejects with a ConnectionError.

export class ConnectionError extends Error {}

function throwConnectionError(cause) {
  throw new ConnectionError("The playground's server is not responding. Reconnecting…", { cause });
}

async function sendRequest(path, body, signal) {
  const options = body ? { method: "POST", body: JSON.stringify(body), signal } : {};
  const response = await fetch(path, options).catch(throwConnectionError);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export async function fetchJson(path, body) {
  return (await sendRequest(path, body)).json().catch(throwConnectionError);
}

export async function* streamJsonLines(path, body, signal) {
  const reader = (await sendRequest(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let remainder = "";
  for (let chunk; !(chunk = await reader.read().catch(throwConnectionError)).done; ) {
    const lines = (remainder + chunk.value).split("\n");
    remainder = lines.pop();
    yield* lines.map(line => JSON.parse(line));
  }
}
