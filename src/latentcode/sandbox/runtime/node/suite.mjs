// Run a file of tests, in node:test or with plain asserts, against the program.
import assert from "node:assert";
import { writeFileSync } from "node:fs";
import { registerHooks } from "node:module";
import { pathToFileURL } from "node:url";
import { loadProgram, programUrl, request, writeReport } from "./loader.mjs";
import { reportFailure } from "./reporter.mjs";

const { token, testsFile, testedNames, requestedNames, isStub } = request;
delete request.token;
const testsUrl = pathToFileURL(testsFile).href;
let isLoading = true;
let hasEnded = false;

function defineTestGlobals() {
  // `console.assert` only prints. The program's own calls are no tests.
  const checkCondition = (condition, message = "console.assert failed") => {
    if (isLoading || new Error().stack.split("\n")[2].includes(request.programFile)) return;
    if (condition) writeReport({ passed: "" });
    else reportFailure("", new assert.AssertionError({ message: String(message) }));
  };
  Object.defineProperty(console, "assert", { get: () => checkCondition, set() {}, configurable: false });
  Object.freeze(Object.freeze(assert).strict);
  globalThis.assert = assert;
  for (const name of ["test", "it", "describe", "before", "after", "beforeEach", "afterEach"]) {
    globalThis[name] = (...args) => isLoading || process.getBuiltinModule("node:test")[name](...args);
  }
  const exit = process.exit.bind(process);
  process.exit = (code) => {
    hasEnded = !new Error().stack.includes(request.programFile); // the tests may exit, and the program may not
    exit(code ?? process.exitCode);
  };
}

/** Write the modules that stand for the program when the tests import or require a relative path. */
function writeFacades({ names, main }) {
  const facade = main instanceof Object ? main : {};
  for (const [name, value] of Object.entries(names)) if (!(name in facade)) Reflect.set(facade, name, value);
  globalThis.__program = { names, facade };
  const exports = [...new Set([...Object.keys(names), ...testedNames])].filter((name) => name !== "default");
  const lines = exports.map((name, index) => {
    const key = JSON.stringify(name);
    return `const v${index} = __program.names[${key}]; export { v${index} as ${key} };`;
  });
  writeFileSync("facade.mjs", `export default __program.facade;\n${lines.join("\n")}`);
  writeFileSync("facade.cjs", "module.exports = __program.facade;");
}

function createStub() {
  const names = Object.fromEntries(testedNames.map((name) => [name, function () {}]));
  return { names, main: function () {} };
}

defineTestGlobals();
registerHooks({
  resolve(specifier, context, resolveNext) {
    if (context.parentURL === programUrl && specifier === "node:test") {
      // The program's own tests must not count.
      return { url: pathToFileURL("no_tests.cjs").href, shortCircuit: true };
    }
    if (context.parentURL !== testsUrl || !/^\.|^solution$/.test(specifier)) return resolveNext(specifier, context);
    const extension = [...context.conditions].includes("require") ? "cjs" : "mjs";
    return { url: pathToFileURL(`facade.${extension}`).href, shortCircuit: true };
  },
});
const hookNames = ["test", "it", "describe", "suite", "before", "after", "beforeEach", "afterEach"];
const hookExports = hookNames.map((name) => `module.exports.${name} = module.exports;`);
writeFileSync("no_tests.cjs", `module.exports = () => {};\n${hookExports.join("\n")}`);
process.on("uncaughtExceptionMonitor", (error) => reportFailure("", error));
process.on("exit", () => hasEnded && writeReport({ token }));
writeReport({ started: true });
try {
  const program = isStub ? createStub() : await loadProgram();
  writeFacades(program);
  for (const [name, value] of Object.entries(program.names)) {
    // A helper that is named like a global, such as `assert`, must not replace it for the tests.
    if (!(name in globalThis) || (requestedNames.includes(name) && name !== "assert")) globalThis[name] = value;
  }
  isLoading = false;
  await import(testsUrl);
} catch (error) {
  reportFailure("", error, isLoading);
}
hasEnded = true;
