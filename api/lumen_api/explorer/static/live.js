// Keeps a list of events live. live.py describes the messages, and has rendered and escaped their rows.
// The stream is read with fetch, because EventSource hides an error's status and gives up for good after one.

const RETRY_MS = [500, 1000, 2000, 5000, 15000];
const MAX_SILENCE_MS = 20000; // The server sends something every five seconds.

export function follow(list) {
  const url = new URL(list.dataset.stream, location);
  const status = list.querySelector("#live");
  let connection, timer, failures = 0, hasEnded = false;

  function show(text, tone) {
    if (status.textContent !== text) status.textContent = text;
    status.className = `status ${tone}`;
  }

  function receive(message) {
    if (message.error) return refused(message.status);
    if (message.reload) return reload();
    failures = 0;
    if (message.cursor) url.searchParams.set("cursor", message.cursor);
    if (message.rows) addRows(list, message.rows, message.is_cut);
    show(message.pause ? `Not live: ${message.pause}` : "Live", message.pause ? "warn" : "good");
  }

  function refused(code) {
    if (code === 401) {
      hasEnded = true;
      show("Not live: the API key is no longer valid. ", "bad");
      const next = new URLSearchParams({ next: location.pathname + location.search });
      status.append(Object.assign(document.createElement("a"), { href: `/explorer/key?${next}`, text: "Sign in" }));
    } else if ((code === 400 || code === 410) && performance.now() > RETRY_MS.at(-1)) {
      reload(); // The cursor is void, as after a reset. A page that has just loaded waits, so that this cannot loop fast.
    }
  }

  function reload() {
    hasEnded = true;
    location.reload();
  }

  async function listen() {
    const own = (connection = new AbortController());
    const expectMessage = () => {
      clearTimeout(timer);
      timer = setTimeout(() => own.abort(), MAX_SILENCE_MS);
    };
    try {
      expectMessage();
      const response = await fetch(url, { signal: own.signal, cache: "no-store" });
      if (!response.ok) refused(response.status);
      else await readMessages(response, (message) => (expectMessage(), receive(message)));
    } catch {
      // The connection failed or was aborted, which is handled below as its end.
    }
    if (own !== connection) return;
    clearTimeout(timer);
    if (hasEnded) return;
    show("Reconnecting…", "warn");
    timer = setTimeout(listen, RETRY_MS[Math.min(failures++, RETRY_MS.length - 1)]);
  }

  // A browser allows six connections to a host, so a tab that is out of sight gives up its own.
  function followIfVisible() {
    clearTimeout(timer);
    connection?.abort();
    connection = null;
    if (!document.hidden && !hasEnded) listen();
  }
  document.addEventListener("visibilitychange", followIfVisible);
  followIfVisible();
}

// Calls `receive` with the JSON of each Server-Sent Event, until the stream ends.
async function readMessages(response, receive) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) receive(JSON.parse(line.slice(5)));
  }
}

// Puts rows at the top. If old rows go, or the server left some out, the next page then starts below the last row.
function addRows(list, html, isCut) {
  const body = list.querySelector("tbody"), maxRows = Number(list.dataset.maxRows), before = body.rows.length;
  body.insertAdjacentHTML("afterbegin", html);
  for (const row of [...body.rows].slice(0, body.rows.length - before)) row.classList.add("new");
  body.parentElement.hidden = false;
  list.querySelector(".empty")?.remove();
  if (!isCut && body.rows.length <= maxRows) return;
  while (body.rows.length > maxRows) body.deleteRow(-1);
  const next = list.querySelector("[rel=next]"), address = new URL(next.href);
  address.searchParams.set("after", body.rows[maxRows - 1].dataset.after);
  next.href = address;
  next.hidden = next.parentElement.hidden = false;
}
