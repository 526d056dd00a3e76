// A sample as a conversation, with its reasoning, its calls and their results.

import { asText, el, formatNumber, textBlock, visible } from "./dom.js";
import { factsTable } from "./explanation.js";
import { callText } from "./sample.js";

const REASONING_KEYS = ["reasoning_content", "thinking", "reasoning"];
/** Reasoning at the start of a turn. The prompt may have held its opening tag, and a limit may have cut off its end. */
const REASONING = /^\s*(?:<think>|\[THINK\])(.*?)(?:<\/think>|\[\/THINK\]|$)|^(.*?)(?:<\/think>|\[\/THINK\])/s;

export function promptTranscript(sample) {
  const messages = sample.promptMessages.map((message) => bubble(message.role, "", body(message)));
  return el("div", { class: "transcript" }, messages, infoBox("info from reset", sample.record.reset_info));
}

/** Return all that follows the prompt. `colouredTurns` take the place of the policy's messages. */
export function completionTranscript(sample, colouredTurns) {
  const { turns, info, last_observation, sequences = [] } = sample.record;
  let turn = -1;
  const draw = (message) => {
    if (turns && message.role !== "assistant") {
      return bubble(message.name ? `${message.role} ${message.name}` : message.role, "observation", body(message));
    }
    turn += 1;
    const figures = Object.entries(turns?.[turn] ?? {}).map(([name, value]) => `${name} ${formatNumber(value)}`);
    const number = sequences.findIndex((sequence) => sequence.turns.includes(turn));
    if (number >= 0) figures.unshift(`sequence ${number + 1}`);
    return [
      number > 0 && sequences[number].turns[0] === turn ? sequenceStart(number, sequences[number].prompt) : null,
      bubble(message.role, "policy", colouredTurns[turn] ?? body(message), figures.join(" · ")),
      infoBox("info", info?.[turn]),
    ];
  };
  const last = last_observation && bubble("last observation", "observation", textBlock(last_observation), "not seen");
  return el("div", { class: "transcript" }, sample.messages.map(draw), last || null);
}

/** All that the policy read for a call of an agent that did not extend an earlier call. */
function sequenceStart(number, prompt) {
  const messages = prompt.map((message) => bubble(message.role, "", body(message)));
  const summary = el("summary", {}, `The next turn starts sequence ${number + 1}. Show its whole prompt.`);
  return el("details", { class: "sequence" }, summary, el("div", { class: "transcript" }, messages));
}

function bubble(speaker, kind, content, note = "") {
  const heading = el("div", { class: "speaker" }, el("span", {}, visible(asText(speaker))), el("span", {}, note));
  return el("div", { class: `message ${kind}` }, heading, content);
}

function body(message) {
  let content = asText(message.content ?? "");
  let reasoning = REASONING_KEYS.map((key) => message[key]).find(Boolean);
  const tagged = !reasoning && ["assistant", "completion"].includes(message.role) && REASONING.exec(content);
  if (tagged) {
    reasoning = (tagged[1] ?? tagged[2]).trim();
    content = content.slice(tagged[0].length).trimStart();
  }
  const parts = [
    reasoning &&
      el("details", { class: "reasoning", open: true }, el("summary", {}, "Reasoning"), textBlock(reasoning)),
    content.trim() && textBlock(content, message.role === "tool" ? "code" : ""),
    ...(message.tool_calls ?? []).map((call) => textBlock(callText(call), "code call")),
  ].filter(Boolean);
  return parts.length ? parts : el("div", { class: "muted" }, content ? "(only white space)" : "(empty)");
}

function infoBox(title, info) {
  const table = factsTable(info);
  return table && el("div", { class: "info" }, el("div", { class: "speaker" }, title), table);
}
