// The small print: settings and totals, and where and how the run was started.

import { byId, fill, html } from "./dom.js";
import { findingOf } from "./findings.js";
import { bytes, duration, joined, number, percent } from "./format.js";

const COMMIT_DIGITS = 12;

export function showDetails({ status, events }, origin) {
  const { schedule, ranks } = status;
  const slowest = ranks?.slowest;
  fill(
    byId("details"),
    ...rows({
      "Save every": schedule.save_every,
      "Evaluate every": schedule.eval_every,
      Samples: number(status.samples),
      Tokens: number(status.tokens),
      "Host memory": bytes(status.host_memory_bytes),
      "Device memory": bytes(status.device_allocated_bytes),
      "GPU in use": percent(status.device_utilization_ratio),
      "GPU starved of data": percent(status.device_starved_ratio),
      "GPU power and heat": joined(
        whole(status.device_power_watts, "W"),
        whole(status.device_temperature_celsius, "°C"),
      ),
      "GPU clock": joined(
        percent(status.device_clock_ratio),
        status.device_throttle_reasons?.join(", "),
      ),
      "Allocator retries": number(status.counters?.allocator_retries || null),
      "Slowest rank":
        slowest && `${slowest.rank} on ${slowest.host}, ${duration(slowest.lag_seconds)} behind`,
      // After a divergence, the banner names the one to go on from.
      "Last checkpoint": !findingOf(status, "diverged") && lastCheckpoint(status, events),
    }),
  );
  fill(
    byId("origin"),
    ...rows({
      Command: origin.command?.map(quoted).join(" "),
      Directory: origin.working_directory,
      Host: origin.host,
      Commit: origin.git_commit?.slice(0, COMMIT_DIGITS),
    }),
  );
}

/** After a resume the status may know only the checkpoint's step. Its event has the path. */
function lastCheckpoint({ last_checkpoint: last, checkpoint }, events) {
  const wrote = ({ step, path }) => step === last?.step && path;
  return last?.path ?? checkpoint?.path ?? events.findLast(wrote)?.path;
}

const whole = (value, unit) => value != null && `${Math.round(value)} ${unit}`;

/** As a shell needs it, so that the command can be pasted. */
const quoted = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

const rows = (values) =>
  Object.entries(values)
    .filter(([, value]) => value)
    .map(([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value)));
