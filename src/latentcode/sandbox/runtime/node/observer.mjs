// Run the program on many inputs, and report what each step does, in the format of `runtime/observer.py`.
import { crc32 } from "node:zlib";
import { format } from "node:util";
import { loadProgram, request, writeReport } from "./loader.mjs";

const MAX_ITEMS = 2000, MAX_DEPTH = 12, MAX_CHARACTERS = 240, MAX_ITERATIONS = 200;
const TIMEOUT = Symbol("timeout");
const arcs = new Set();
let blocksLeft = Infinity, previousBlock = 0, randomState = 0, clock = 0, output = "", calls = [], timers = [];

// The program calls this on entering each block. A limit on blocks, unlike one on time, is repeatable.
globalThis.__enterBlock = (block) => {
  arcs.add(previousBlock * 65536 + block);
  previousBlock = block;
  if (--blocksLeft < 0) throw TIMEOUT;
};
let thrown;
globalThis.__recordThrow = (error) => (thrown = error);

function simulateEnvironment() {
  console.log = console.info = (...values) => void (output += output.length < 2 ** 20 ? `${format(...values)}\n` : "");
  console.error = console.warn = console.assert = () => {};
  Math.random = () => (randomState = (Math.imul(randomState, 1664525) + 1013904223) >>> 0) / 2 ** 32;
  Date.now = () => 1.7e12 + clock;
  globalThis.setTimeout = (callback, delay = 0, ...args) => {
    if (delay > 0) calls.push(["setTimeout", delay]);
    timers.push({ time: clock + Number(delay), run: () => callback(...args), unref() {} });
    return timers.at(-1);
  };
  globalThis.setInterval = () => ({ unref() {} });
  globalThis.clearTimeout = (timer) => void (timers = timers.filter((other) => other !== timer));
  process.exit = () => {
    throw new Error("process.exit");
  };
  process.on("unhandledRejection", () => {});
}

const fixtures = {
  readClock: () => clock,
  advanceClock: (duration) => void (clock += duration),
  /** Return a function that gives one of `outcomes`, chosen by its arguments or in turn. An error class is thrown. */
  makeCallback(outcomes, inTurn = false) {
    let callCount = 0;
    return (...args) => {
      const key = describeValue(args.slice(0, 1));
      if (calls.length < MAX_ITERATIONS) calls.push(["callback", key]);
      const outcome = outcomes[inTurn ? Math.min(callCount++, outcomes.length - 1) : crc32(key) % outcomes.length];
      if (outcome === Error) throw __recordThrow(new Error("callback failed"));
      return structuredClone(outcome);
    };
  },
  makeAsyncCallback(...settings) {
    const callback = fixtures.makeCallback(...settings);
    return async (...args) => callback(...args);
  },
};

/** Return canonical JavaScript for `value`: keys are sorted, and numbers are rounded to 10 digits. */
function describeValue(value, depth = 0) {
  if (typeof value === "string") return `'${JSON.stringify(value).slice(1, -1).replaceAll("'", "\\'")}'`;
  if (typeof value === "number") return String(Number.isInteger(value) ? value : Number(value.toPrecision(10)));
  if (typeof value === "function") return "<function>";
  if (typeof value !== "object" || value === null) return String(value) + (typeof value === "bigint" ? "n" : "");
  if (depth > MAX_DEPTH || --describeValue.itemsLeft < 0) return "...";
  const describeItems = (items) => Iterator.from(items).take(MAX_ITEMS).map((item) => describeValue(item, depth + 1)).toArray();
  if (Array.isArray(value) || ArrayBuffer.isView(value)) return `[${describeItems(value).join(", ")}]`;
  if (value instanceof Map || value instanceof Set) {
    return `new ${value instanceof Map ? "Map" : "Set"}([${describeItems(value).sort().join(", ")}])`;
  }
  if (value instanceof Date) return `new Date(${describeValue(value.toJSON())})`;
  if (value instanceof Error) return `<${value.name}>`;
  // Private state differs between correct programs, so an instance shows only the attributes that the task names.
  const isPlain = [Object.prototype, null].includes(Object.getPrototypeOf(value));
  const keys = Object.keys(value).filter((key) => isPlain || request.attributes.includes(key)).slice(0, MAX_ITEMS).sort();
  const fields = keys.map((key) => `${/^[A-Za-z_]\w*$/.test(key) ? key : describeValue(key)}: ${describeValue(value[key], depth + 1)}`);
  return isPlain || fields.length ? `{${fields.join(", ")}}` : "<object>";
}

function shortenText(text) {
  if (text.length <= MAX_CHARACTERS) return text;
  return `${text.slice(0, MAX_CHARACTERS - 40)}... <${text.length} characters, ${crc32(text).toString(16)}>`;
}

function describeShortly(value) {
  describeValue.itemsLeft = 10 * MAX_ITEMS; // bounds the cost of a cyclic value
  return shortenText(describeValue(value).toWellFormed());
}

/** Whether `actual` equals `expected`, which was written down with rounded numbers, and with null for undefined. */
function isClose(actual, expected) {
  if (typeof expected === "number" && ["number", "bigint"].includes(typeof actual)) {
    const digits = String(expected).split(".")[1]?.length ?? 0;
    const tolerance = Math.max(digits ? 1e-6 * Math.abs(expected) : 0, digits > 2 ? 0.5 * 10 ** -digits : 1e-9);
    return Object.is(actual, expected) || Math.abs(Number(actual) - expected) <= tolerance;
  }
  if (expected === null || expected === undefined) return actual === null || actual === undefined;
  if (actual instanceof Map && expected.constructor === Object) actual = Object.fromEntries(actual);
  if (actual instanceof Object && [Object, Array].includes(expected.constructor)) {
    const keys = new Set([...Object.keys(actual), ...Object.keys(expected)]);
    const hasSameLength = Array.isArray(actual) === Array.isArray(expected) && Object.keys(actual).length === Object.keys(expected).length;
    return hasSameLength && [...keys].every((key) => isClose(actual[key], expected[key]));
  }
  return describeShortly(actual) === describeShortly(expected);
}

/** Await a promise on the simulated clock, and exhaust an iterator unless a variable keeps it. */
async function resolveValue(value, isStored) {
  if (value?.[Symbol.asyncIterator] && !isStored) value = Array.fromAsync(value);
  if (!(value instanceof Promise)) {
    return value instanceof Iterator && !isStored ? value.take(MAX_ITERATIONS).toArray() : value;
  }
  let isSettled = false;
  value.finally(() => (isSettled = true));
  for (let count = 0; count < MAX_ITERATIONS; count++) {
    await new Promise(setImmediate);
    if (isSettled) return value;
    const timer = timers.sort((first, second) => first.time - second.time).shift();
    clock = Math.max(clock, timer?.time ?? 0);
    timer?.run();
  }
  throw TIMEOUT;
}

function evaluateSource(source, scope, args) {
  return new Function("scope", "__args", `with (scope) { return (${source}\n); }`)(scope, args);
}

function checkExpectation(expected, value, observation, scope) {
  if (expected.errorName) return "error" in observation && ["Error", value?.name].includes(expected.errorName);
  if ("error" in observation) return false;
  try {
    if (value !== undefined || !output) return isClose(value, evaluateSource(expected.source, scope));
  } catch {} // it is printed text
  return (output || String(value)).trim() === expected.text.trim();
}

async function observeStep(step, scope, mutableArguments) {
  const observation = {};
  let value, before;
  [output, calls, thrown] = ["", [], undefined];
  try {
    const args = step.arguments === null ? [] : evaluateSource(`[${step.arguments}]`, scope);
    mutableArguments.push(...args.filter((argument) => argument instanceof Object));
    before = describeShortly(mutableArguments);
    value = evaluateSource(step.arguments === null ? step.code : `${step.code}(...__args)`, scope, args);
    value = await resolveValue(value, Boolean(step.target));
    if (step.target) scope[step.target] = value;
    observation.value = step.target === "subject" ? "<object>" : describeShortly(value);
    if (mutableArguments.length && value instanceof Object) {
      observation.aliasing = mutableArguments.includes(value) ? "an argument itself" : "a new object";
    }
  } catch (error) {
    value = error;
    observation.error = String(error?.name ?? "Error");
    observation.is_deliberate = error === thrown;
  }
  if (blocksLeft < 0 || value === TIMEOUT) return { timeout: true };
  if (before !== undefined && describeShortly(mutableArguments) !== before) {
    observation.arguments = describeShortly(mutableArguments);
  }
  if (output) observation.output = shortenText(output.toWellFormed());
  if (calls.length) observation.calls = describeShortly(calls);
  if (step.expected) observation.is_expected = checkExpectation(step.expected, value, observation, scope);
  return observation;
}

simulateEnvironment();
writeReport({ started: true });
const { names, error } = await loadProgram().catch((error) => ({ error }));
if (error?.code === "ERR_UNSUPPORTED_TYPESCRIPT_SYNTAX") writeReport({ unsupported: error.message });
for (const steps of request.inputs) {
  const scope = { ...names, ...fixtures }, mutableArguments = [], observations = [], knownCount = arcs.size;
  [randomState, clock, timers] = [request.seed, 0, []];
  for (const step of steps) {
    blocksLeft = steps.some(({ expected }) => expected) ? request.maxExampleBlocks : request.maxBlocks;
    const observation = names ? await observeStep(step, scope, mutableArguments) : { error: String(error?.name ?? "Error") };
    observations.push(observation);
    if (observation.timeout || (observation.error && step.target && !step.expected)) break;
  }
  writeReport({ steps: observations, is_new: arcs.size > knownCount });
}
process.reallyExit(0);
