// The form that asks for the API key.

import { hasKey, setKey } from "./api.js";
import { byId, partsOf, setText } from "./dom.js";

const [form, field] = [byId("unlock"), byId("key")];

/** Resolves once a key has been given. */
export function askForKey() {
  setText(byId("refusal"), hasKey() ? "The gateway refused that key." : "");
  setKey("");
  form.hidden = false;
  field.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      setKey(field.value.trim());
      form.reset();
      form.hidden = true;
      resolve();
    };
  });
}

byId("forget").onclick = () => {
  setKey("");
  partsOf("chat").clear.click();
  location.reload();
};
