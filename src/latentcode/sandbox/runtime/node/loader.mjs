// Shared by the harnesses: the request, the report stream, and the loading of the program.
import { readFileSync, unlinkSync, writeSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const descriptor = Number(process.argv.pop());
const { stringify } = JSON;

export const request = JSON.parse(readFileSync("request.json", "utf8"));
unlinkSync("request.json");
export const programUrl = pathToFileURL(request.programFile).href;

/** Write `report` as one line of JSON. */
export function writeReport(report) {
  writeSync(descriptor, `${stringify(report)}\n`);
}

/** Import the program, a module or a plain script. Return its top-level names and exports, and its default export. */
export async function loadProgram() {
  let names = {};
  globalThis.__declareNames = (declared) => void (names = declared);
  globalThis.require ??= createRequire(programUrl); // model-written modules often mix `import` and `require`
  const namespace = await import(programUrl);
  const exported = namespace.default;
  names = { ...names, ...namespace, ...(exported instanceof Object ? exported : {}) };
  delete names.default;
  delete names["module.exports"];
  const main = typeof exported === "function" ? exported : (names[request.ownName] ?? names[request.entryPoint]);
  if (request.entryPoint && main) names[request.entryPoint] ??= names[request.ownName] ?? main;
  return { names, main };
}
