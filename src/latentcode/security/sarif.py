"""Read the findings of other analyzers from SARIF 2.1 logs."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from latentcode.data.io import PathLike, Row, read_rows
from latentcode.errors import InputError, LatentcodeError
from latentcode.security.findings import CWES, Finding

_CWE = re.compile(r"cwe[-_/: ]?0*(\d{1,5})", re.IGNORECASE)  # external/cwe/cwe-022, CWE-22: Improper ..., CWE22
_PARENT_CWES = {23: 22, 36: 22, 80: 79, 83: 79, 95: 94, 96: 94, 1336: 94, 297: 295, 599: 295}
# bandit uses other CWEs for these: 78 for eval and exec, 20 for yaml.load, 94 for autoescape.
_BANDIT_CWES = {"B102": 94, "B307": 94, "B506": 502, "B701": 79}


class SarifResult(NamedTuple):
    path: Path  # relative if the log does not say where the analyzer ran
    finding: Finding | None  # None if its rule names no CWE
    rule_id: str


def read_sarif(path: PathLike, preferred_cwes: Collection[int] = CWES) -> list[SarifResult]:
    """Return one result for each location in the log at `path`, including suppressed ones.

    A rule with several CWEs is filed under one of `preferred_cwes` if possible. Raises InputError for an invalid log.
    """
    runs = [log.get("runs") for _, log in read_rows(path)]
    try:
        if runs:
            return [result for log_runs in runs for run in log_runs for result in _parse_run(run, path, preferred_cwes)]  # type: ignore[union-attr]
    except LatentcodeError:
        raise
    except AttributeError, LookupError, TypeError, ValueError, OverflowError:
        pass
    raise InputError(f"{path} is not a SARIF 2.1 log. Have the analyzer write one, as `bandit -f sarif` does.")


def resolve_result_path(result: SarifResult, files: Collection[Path], log: PathLike) -> Path | None:
    """Return the one of the resolved `files` that `result` in `log` refers to, or None.

    A path from another machine is matched by its longest suffix. Raises InputError if that is ambiguous.
    """
    for directory in (Path.cwd(), Path(log).parent):
        if (exact_path := (directory / result.path).resolve()) in files:
            return exact_path
        if exact_path.exists():  # it exists, but was not audited
            return None
    result_parts = result.path.parts[::-1]

    def count_shared_parts(file: Path) -> int:
        pairs = zip(result_parts, file.parts[::-1], strict=False)
        return next((count for count, (left, right) in enumerate(pairs) if left != right), len(result_parts))

    min_length = 1 if result.path.is_absolute() else max(len(result_parts), 1)
    max_length = max([min_length, *map(count_shared_parts, files)])
    matches = [file for file in files if count_shared_parts(file) == max_length]
    if len(matches) > 1:
        raise InputError(f"{log}: '{result.path}' is {matches[0]} or {matches[1]}. Run audit where the analyzer ran.")
    return matches[0] if matches else None


def _parse_run(run: Row, log: PathLike, preferred_cwes: Collection[int]) -> Iterator[SarifResult]:
    tool = run.get("tool", {})
    driver = tool.get("driver", {})
    name = driver.get("name", "SARIF")
    has_failed = any(invocation.get("executionSuccessful") is False for invocation in run.get("invocations", ()))
    if has_failed or run.get("results") is None:
        raise InputError(f"{log}: {name} did not finish, so its results are incomplete. Run it again.")
    components = [*tool.get("extensions", ()), driver]
    all_rules = [rule for component in components for rule in component.get("rules", ())]
    rules = {rule[key]: rule for rule in all_rules for key in ("id", "guid") if key in rule}
    for result in run["results"]:
        if result.get("kind") in ("pass", "notApplicable") or result.get("baselineState") == "absent":
            continue
        rule = _find_rule(result, tool, rules, log)
        rule_id = result.get("ruleId") or result.get("rule", {}).get("id") or rule.get("id", "")
        numbers = _find_cwes(run, rule, result) or list(map(int, _CWE.findall(rule_id)))
        if name.lower() == "bandit" and rule_id in _BANDIT_CWES:
            numbers = [_BANDIT_CWES[rule_id]]
        parents = [_PARENT_CWES.get(number, number) for number in numbers]
        cwe = next((number for number in (*parents, *numbers) if number in preferred_cwes), next(iter(parents), None))
        message = f"{name} {rule_id}: {result.get('message', {}).get('text', 'no message')}"
        for location in result.get("locations") or [{}]:
            physical = location.get("physicalLocation", {})
            finding = Finding(cwe, int(physical.get("region", {}).get("startLine", 1)), message) if cwe else None
            artifact = physical.get("artifactLocation") or result.get("analysisTarget", {})
            yield SarifResult(_parse_location(artifact, run), finding, rule_id)


def _find_rule(result: Row, tool: Row, rules: dict[str, Row], log: PathLike) -> Row:
    """Return the rule of `result` by index, GUID or hierarchical id, or {} if the log does not describe it."""
    reference = result.get("rule", {})
    rule_id = result.get("ruleId") or reference.get("id") or ""
    index = max(reference.get("index", -1), result.get("ruleIndex", -1))
    extension = _find_component(reference.get("toolComponent", {}), tool.get("extensions", []))
    component = extension or tool.get("driver", {})
    if 0 <= index < len(component.get("rules", ())):
        rule = component["rules"][index]
        if not rule_id or f"{rule_id}/".startswith(f"{rule.get('id')}/") or rule_id not in rules:
            return rule
    elif index >= 0 and not rule_id:
        raise InputError(f"{log}: a result has rule index {index}, but no such rule exists. Run the analyzer again.")
    while rule_id and rule_id not in rules:  # `py/path-injection/tar` belongs to `py/path-injection`
        rule_id = rule_id.rpartition("/")[0]
    return rules.get(reference.get("guid")) or rules.get(rule_id, {})


def _find_component(reference: Row, components: list[Row]) -> Row:
    """Return the extension or taxonomy among `components` that `reference` names, or {}."""
    if 0 <= reference.get("index", -1) < len(components):
        return components[reference["index"]]
    keys = reference.keys() & {"guid", "name"}
    return next((part for part in components if any(part.get(key) == reference[key] for key in keys)), {})


def _find_cwes(run: Row, *objects: Row) -> list[int]:
    """Return the CWEs in the tags, properties and taxa of `objects`, which are a rule and its result."""
    numbers: list[int] = []
    for sarif_object in objects:
        properties = sarif_object.get("properties", {})
        numbers += map(int, _CWE.findall(json.dumps([properties.get("tags"), properties.get("cwe")])))
        listed = properties.get("cwe")
        numbers += [int(cwe) for cwe in (listed if isinstance(listed, list) else [listed]) if str(cwe).isdecimal()]
        targets = [relation["target"] for relation in sarif_object.get("relationships", ())]
        for taxon in (*sarif_object.get("taxa", ()), *targets):
            reference = taxon.get("toolComponent", {})
            taxonomy = _find_component(reference, run.get("taxonomies", [])) or reference
            if "id" not in taxon and 0 <= taxon.get("index", -1) < len(taxonomy.get("taxa", ())):
                taxon = taxonomy["taxa"][taxon["index"]]
            is_cwe = taxonomy.get("name", "").upper() == "CWE"
            numbers += map(int, re.findall(r"\d+" if is_cwe else _CWE, taxon.get("id", "")))
    return numbers


def _parse_location(location: dict[str, Any], run: Row) -> Path:
    if "uri" not in location and "index" in location:
        location = run["artifacts"][location["index"]]["location"]
    base = run.get("originalUriBaseIds", {}).get(location.get("uriBaseId"), {}).get("uri", "")
    return Path(unquote(urlsplit(urljoin(base, location.get("uri", ""))).path).replace("\\", "/"))
