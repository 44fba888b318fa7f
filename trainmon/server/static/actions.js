// The buttons: ask, send, follow the request to its end, and say what came of it.

import { keepToken, OtherRunError, readRequest, send } from "./api.js";
import { byId, fill, html } from "./dom.js";
import { count } from "./format.js";

const FOLLOW_MS = 1000;
const ACTIONS = {
  checkpoint: { noun: "checkpoint", done: "Saved" },
  evaluate: { noun: "evaluation", done: "Evaluated" },
  stop: { noun: "stop", done: "Stopped" },
};

/** Calls `onSettled` after each action, whatever came of it. */
export function connectButtons(onSettled) {
  for (const action of Object.keys(ACTIONS)) {
    const button = byId(action);
    const outcome = byId("outcomes").appendChild(html("p", { class: "notice" }));
    const say = (tone, text) => {
      outcome.dataset.tone = tone;
      fill(outcome, text);
    };
    button.onclick = async () => {
      if (button.ariaDisabled || (action === "stop" && !(await confirmStop()))) return;
      for (const old of byId("outcomes").querySelectorAll(":not([data-tone=busy])")) fill(old);
      button.ariaDisabled = true; // unlike `disabled`, this keeps the keyboard's focus
      say("busy", `Waiting for the ${ACTIONS[action].noun}, which starts at the end of a step…`);
      say(...(await perform(action).catch((error) => lost(action, error))));
      button.ariaDisabled = null;
      onSettled();
    };
  }
}

/** Resolves to a tone and a sentence. */
async function perform(action) {
  const { noun, done } = ACTIONS[action];
  let { code, body } = await send(action);
  while (code === 401) {
    if (!(await askForToken(body.detail))) return ["idle", `The ${noun} needs the token.`];
    ({ code, body } = await send(action));
  }
  if (!body.id) return ["bad", `The ${noun} was refused: ${body.detail}`];
  while (body.state === "pending" || body.state === "running") {
    await new Promise((resolve) => setTimeout(resolve, FOLLOW_MS));
    body = await readRequest(body.id);
  }
  if (body.state === "failed") return ["bad", `The ${noun} failed: ${body.error}`];
  return ["good", `${done} at step ${count(body.step)}${body.path ? `: ${body.path}` : "."}`];
}

function lost(action, error) {
  const { noun } = ACTIONS[action];
  return error instanceof OtherRunError
    ? ["bad", `The ${noun} was not sent, because this address is now another run’s.`]
    : ["warn", `The run did not answer, so it is not known whether the ${noun} happened.`];
}

function confirmStop() {
  const name = html("strong", {}, byId("name").textContent);
  fill(byId("stop-text"), name, " will finish its step, save if it is set up to, and end.");
  return ask(byId("stop-dialog"));
}

async function askForToken(whereItIs) {
  const input = byId("token");
  fill(byId("token-text"), whereItIs);
  const agreed = await ask(byId("token-dialog"));
  if (agreed) keepToken(input.value.trim());
  input.value = "";
  return agreed;
}

function ask(dialog) {
  dialog.returnValue = ""; // Escape would leave the last answer in place
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue !== ""), { once: true });
  });
}
