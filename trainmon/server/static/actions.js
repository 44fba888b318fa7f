// The buttons: ask, send, follow the request to its end, and say what came of it.

import { get, keepToken, OtherRunError, send } from "./api.js";
import { byId, fill, html } from "./dom.js";
import { count, number, plural, wholeDuration } from "./format.js";
import { showProfile } from "./profile.js";

const FOLLOW_MS = 1000;
// `prepare` asks the person first, and resolves to the parameters, or to null for "no".
const ACTIONS = {
  checkpoint: { noun: "checkpoint", done: "Saved" },
  evaluate: { noun: "evaluation", done: "Evaluated" },
  profile: { noun: "profile", done: "Profiled", prepare: chooseProfile },
  stop: { noun: "stop", done: "Stopped", prepare: confirmStop },
};

/** Calls `onSettled` after each action, whatever came of it. */
export function connectButtons(currentStatus, onSettled) {
  for (const action of Object.keys(ACTIONS)) {
    const button = byId(action);
    const outcome = byId("outcomes").appendChild(html("p", { class: "notice" }));
    const say = (tone, text) => {
      outcome.dataset.tone = tone;
      fill(outcome, text);
    };
    button.onclick = async () => {
      const status = currentStatus();
      const { prepare = () => ({}) } = ACTIONS[action];
      const parameters = !button.ariaDisabled && (await prepare(status));
      if (!parameters) return;
      for (const old of byId("outcomes").querySelectorAll(":not([data-tone=busy])")) fill(old);
      button.ariaDisabled = true; // unlike `disabled`, this keeps the keyboard's focus
      say("busy", `Waiting for the ${ACTIONS[action].noun}, which starts at the end of a step…`);
      say(...(await perform(action, status, parameters).catch((error) => lost(action, error))));
      button.ariaDisabled = null;
      onSettled();
    };
  }
}

/** Resolves to a tone and a sentence. */
async function perform(action, status, parameters) {
  const { noun, done } = ACTIONS[action];
  let { code, body } = await send(action, status, parameters);
  while (code === 401) {
    if (!(await askForToken(body.detail))) return ["idle", `The ${noun} needs the token.`];
    ({ code, body } = await send(action, status, parameters));
  }
  if (!body.id) return ["bad", `The ${noun} was refused: ${body.detail}`];
  // "Stop anyway" has accepted the loss, and a run that can never save refuses a stop that saves.
  const refusesToSave = body.state === "failed" && body.step === null && status.can_save === false;
  if (action === "stop" && refusesToSave && parameters.save !== false) {
    return perform(action, status, { save: false });
  }
  while (body.state === "pending" || body.state === "running") {
    await new Promise((resolve) => setTimeout(resolve, FOLLOW_MS));
    body = await get(`requests/${body.id}`);
  }
  if (body.state === "failed") return ["bad", `The ${noun} failed: ${body.error}`];
  if (body.profile) showProfile(body);
  const what = `${done} at step ${count(body.step)}`;
  if (action === "stop" && status.can_save === false && !body.path) return ["warn", `${what}.`];
  const scores = Object.entries(body.scores ?? {}).map(([name, v]) => `${name} ${number(v)}`);
  const result = body.path ?? scores.join(", ");
  return ["good", result ? `${what}: ${result}` : `${what}.`];
}

function lost(action, error) {
  const { noun } = ACTIONS[action];
  return error instanceof OtherRunError
    ? ["bad", `The ${noun} was not sent, because this address is now another run’s.`]
    : ["warn", `The run did not answer, so it is not known whether the ${noun} happened.`];
}

async function chooseProfile({ world_size: ranks }) {
  const [steps, rank] = [byId("profile-steps"), byId("profile-rank")];
  rank.max = ranks - 1;
  if (ranks === 1) rank.value = 0;
  rank.parentElement.hidden = ranks === 1;
  if (!(await ask(byId("profile-dialog")))) return null;
  return { steps: steps.valueAsNumber, rank: rank.valueAsNumber };
}

async function confirmStop(status) {
  const saves = status.can_save !== false; // a run of an older version does not say
  const name = html("strong", {}, status.name);
  const outlook = saves ? " will finish its step, save and end." : whatIsLost(status);
  fill(byId("stop-text"), name, outlook);
  fill(byId("stop-confirm"), saves ? "Save and stop" : "Stop anyway");
  return (await ask(byId("stop-dialog"))) ? {} : null;
}

function whatIsLost({ unsaved_steps: steps, unsaved_seconds: seconds, last_checkpoint: last }) {
  const work = `${plural(steps, "step")} (${wholeDuration(seconds)} of work)`;
  const since = last ? `since the checkpoint at step ${count(last.step)}` : "so far";
  return (
    " has no save function, and has not saved since it started. " +
    `Unless its loop saves when asked, stopping loses the ${work} ${since}.`
  );
}

/** `refusal` is the server's text for programs, which may say where the token is. */
async function askForToken(refusal) {
  const input = byId("token");
  const [, place] = refusal.match(/with the token from (.+)/) ?? [];
  byId("token-wrong").hidden = !refusal.includes("token is wrong");
  fill(byId("token-place"), place && ` You can find it in ${place}.`);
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
