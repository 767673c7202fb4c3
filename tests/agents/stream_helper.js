// Follows a response with the stream helper of openai 6: node stream_helper.js URL
import OpenAI from "openai";

const client = new OpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "key" });
const stream = client.responses.stream({ model: "local", input: "hi" });
const types = [];
for await (const event of stream) {
  types.push(event.type);
}
console.log(JSON.stringify({ types, text: (await stream.finalResponse()).output_text }));
