// Starts the parts of a page that need script. A page is complete without them, apart from its charts.

const charts = document.querySelectorAll("[data-chart]");
if (charts.length) import("./charts.js").then((module) => module.drawAll(charts));

const list = document.querySelector("[data-stream]");
if (list) import("./live.js").then((module) => module.follow(list));

// A browser offers the clipboard only over HTTPS and on localhost.
for (const button of navigator.clipboard ? document.querySelectorAll("[data-copy]") : []) {
  button.hidden = false;
  button.onclick = async () => {
    await navigator.clipboard.writeText(button.dataset.copy);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
