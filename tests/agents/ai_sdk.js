// Runs a tool loop with the AI SDK: node ai_sdk.js PROVIDER URL TASK
import { readFileSync, writeFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, url, prompt] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "key" };
const responses = createOpenAI(settings).responses("local");
const [model, providerOptions] = {
  chat: [createOpenAI(settings).chat("local"), {}],
  responses: [responses, {}],
  stateless: [responses, { openai: { store: false, include: ["reasoning.encrypted_content"] } }],
  anthropic: [createAnthropic(settings)("local"), {}],
}[provider];

const tools = {
  write: tool({
    inputSchema: z.object({ path: z.string(), content: z.string() }),
    execute: ({ path, content }) => writeFileSync(path, content) ?? "written",
  }),
  read: tool({
    inputSchema: z.object({ path: z.string() }),
    execute: ({ path }) => readFileSync(path, "utf8"),
  }),
};
const onError = ({ error }) => {
  console.error(error);
  process.exit(1);
};
const options = { model, providerOptions, tools, prompt, onError, maxOutputTokens: 4096 };
console.log(await streamText({ ...options, stopWhen: stepCountIs(9) }).text);
