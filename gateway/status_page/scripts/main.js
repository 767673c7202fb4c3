// Asks the gateway for its status each second, and hands that to the sections.

import { Unauthorized, getStatus, hasKey } from "./api.js";
import { chatWith } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showFigures } from "./figures.js";
import { showLoad } from "./load.js";
import { Service } from "./service.js";
import { showHealth, showSummary } from "./summary.js";
import { showTopology } from "./topology.js";
import { askForKey } from "./unlock.js";

const POLL_MS = 1000;

const main = document.querySelector("main");
const choice = byId("choice").control;
let services = [];

function showChosen() {
  const service = services[choice.selectedIndex];
  if (!service) return;
  chatWith(service);
  showFigures(service);
  showLoad(service);
}

function take(entries) {
  const addressesOf = (list) => list.map(({ address }) => address).join();
  if (addressesOf(entries) !== addressesOf(services)) {
    services = entries.map(({ address }) => new Service(address));
    choice.replaceChildren(...entries.map(({ address }) => new Option(address, address)));
    choice.selectedIndex = Math.max(0, entries.findIndex(({ status }) => status));
    byId("choice").hidden = services.length < 2;
  }
  services.forEach((service, index) => service.update(entries[index]));
  const hasSeveralModels = new Set(services.map(({ model }) => model).filter(Boolean)).size > 1;
  services.forEach(({ address, model }, index) => {
    setText(choice.options[index], hasSeveralModels ? `${model} at ${address}` : address);
  });
}

async function refresh() {
  let failure = null;
  try {
    take((await getStatus()).attention_services);
  } catch (error) {
    failure = error;
    for (const service of services) service.update({});
  }
  const isLocked = failure instanceof Unauthorized;
  main.hidden = isLocked || !services.length;
  byId("forget").hidden = isLocked || !hasKey();
  if (isLocked) {
    showHealth("locked");
    await askForKey();
    return refresh();
  }
  if (failure) showHealth("unreachable", `The gateway gives no status (${failure.message}). Trying again.`);
  else showSummary(services);
  showTopology(services, !failure);
  showChosen();
}

async function poll() {
  try {
    await refresh();
  } finally {
    // A hidden tab gets no frames, so it asks nothing of the servers.
    setTimeout(() => requestAnimationFrame(poll), POLL_MS);
  }
}

choice.onchange = showChosen;
poll();
