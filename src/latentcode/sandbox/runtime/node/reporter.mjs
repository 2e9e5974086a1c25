// A node:test reporter that forwards each test's result.
import { writeReport } from "./loader.mjs";

/** Report `error`, which was thrown in the test named `test`. */
export function reportFailure(test, error, isLoading = false) {
  const line = Number(/\btests\.[jt]s:(\d+)/.exec(error?.stack)?.[1] ?? 0);
  const message = String(error?.message ?? error).replace(/\s+/g, " ").slice(0, 300);
  const failure = { test: test || (line ? `line ${line}` : ""), error: error?.name ?? "Error", message, line };
  writeReport({ failure, code: String(error?.code), isLoading });
}

export default async function* reportEvents(events) {
  for await (const { type, data } of events) {
    const error = data?.details?.error;
    if (data?.skip || data?.todo || error?.failureType === "subtestsFailed") continue;
    if (type === "test:fail") reportFailure(data.name, error.cause ?? error);
    if (type === "test:pass" && data.details.type !== "suite") writeReport({ passed: data.name });
  }
}
