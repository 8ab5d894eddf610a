// An agent in Node.js, with no packages. It streams, and shows each place that the model looks at.
import { readFileSync } from "node:fs";

const row = JSON.parse(readFileSync(0, "utf8"));
const image = { type: "image_url", image_url: { url: row.images[0] } };
const parameters = { type: "object", properties: { place: { type: "integer" } } };
const tools = [{ type: "function", function: { name: "look", parameters } }];
const messages = [{ role: "user", content: [image, { type: "text", text: row.prompt }] }];

for (let turn = 0; turn < 3; turn++) {
  const response = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { Authorization: `Bearer ${process.env.OPENAI_API_KEY}` },
    body: JSON.stringify({ model: "any", messages, tools, stream: true }),
  });
  if (!response.ok) throw new Error(await response.text());
  const events = (await response.text()).split("\n\n").filter((event) => event.startsWith("data: {"));
  const deltas = events.map((event) => JSON.parse(event.slice(6)).choices[0].delta);
  const calls = deltas.flatMap((delta) => delta.tool_calls ?? []);
  const content = deltas.map((delta) => delta.content ?? "").join("");
  messages.push({ role: "assistant", content, tool_calls: calls });
  if (!calls.length) break;
  for (const call of calls) {
    const text = `Place ${JSON.parse(call.function.arguments).place}:`;
    messages.push({ role: "tool", tool_call_id: call.id, content: [{ type: "text", text }, image] });
  }
}
console.log(JSON.stringify(messages).length % 7);
