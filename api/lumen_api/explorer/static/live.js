// Adds each new event to the top of the list. The server has rendered and escaped the row.
const MAX_ROWS = 500;
const rows = document.getElementById("events");
const badge = document.getElementById("live");
const address = new URL(document.currentScript.dataset.stream, location);
let stream;

function listen() {
  stream = new EventSource(address);
  stream.onopen = () => (badge.hidden = false);
  stream.onerror = () => (badge.hidden = true);
  stream.onmessage = (message) => {
    address.searchParams.set("after", message.lastEventId);
    rows.insertAdjacentHTML("afterbegin", JSON.parse(message.data));
    // Dropping old rows would leave a gap above the next page.
    if (rows.children.length > MAX_ROWS) location.reload();
  };
}

// A browser allows six connections to a host, so a tab out of sight gives up its own.
document.addEventListener("visibilitychange", () => (document.hidden ? stream?.close() : listen()));
if (!document.hidden) listen();
