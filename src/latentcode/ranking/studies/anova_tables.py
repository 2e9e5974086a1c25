"""The four ANOVA panels of Table IV in Ribeiro et al."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from latentcode.stats.anova import Term, anova

IN_DISTRIBUTION = "in-distribution"
_FACTORS = ("benchmark", "source", "model", "method", "readout", "fit_framing", "test_framing")


def anova_panels(rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return rows of `panel`, `benchmark`, `term` and `value`: eta squared or, in panel 3, a mean accuracy.

    A factor with one level has no row.

    Raises:
        InputError: `rows` lack a factor or accuracy column of sweep.csv, or are not a balanced design.
    """
    rows = list(rows)
    table: list[dict[str, Any]] = []

    def add_rows(panel: int, benchmark: str, values: Mapping[str, float | None]) -> None:
        values = {term: value for term, value in values.items() if value is not None}
        table.extend({"panel": panel, "benchmark": benchmark, "term": term, "value": v} for term, v in values.items())

    def select_rows(**levels: str) -> list[Mapping[str, Any]]:
        return [row for row in rows if levels.items() <= row.items()]

    terms = anova(select_rows(source=IN_DISTRIBUTION), _FACTORS, "accuracy")
    add_rows(1, "all", {" x ".join(term): value for term, value in terms.items()})
    add_rows(1, "all", {"all terms with benchmark": _sum_terms(terms, "benchmark")})
    for benchmark in dict.fromkeys(row["benchmark"] for row in rows):
        terms = anova(select_rows(source=IN_DISTRIBUTION, benchmark=benchmark), _FACTORS, "accuracy")
        add_rows(2, benchmark, {" x ".join(term): value for term, value in terms.items() if "model" not in term})
        add_rows(2, benchmark, {"model": _sum_terms(terms, "model")})

        sources = dict.fromkeys(row["source"] for row in select_rows(benchmark=benchmark))
        for source in sources if len(sources) > 1 else ():
            accuracies = [float(row["accuracy"]) for row in select_rows(benchmark=benchmark, source=source)]
            add_rows(3, benchmark, {source: float(np.mean(accuracies))})

        terms = anova(select_rows(benchmark=benchmark), _FACTORS, "accuracy")
        model, data = _sum_terms(terms, "model"), _sum_terms(terms, "source", excluded="model")
        construction = [value for term, value in terms.items() if not {"model", "source"} & set(term)]
        add_rows(
            4, benchmark, {"construction": sum(construction) if construction else None, "data": data, "model": model}
        )
    return sorted(table, key=lambda row: row["panel"])


def _sum_terms(terms: Mapping[Term, float], factor: str, excluded: str = "") -> float | None:
    values = [value for term, value in terms.items() if factor in term and excluded not in term]
    return float(sum(values)) if values else None
