"""`steer locate`: which layers and heads encode safety and correctness, and which affect them causally."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.reporting import figures
from latentcode.reporting.document import Figure, Report, Section, Table
from latentcode.steering.heads import Effort, HeadAnalysis
from latentcode.steering.pairs import SAFETY_KINDS, Pair

log = logging.getLogger(__name__)
_MIN_FAMILIES = 2
_REPORTED_HEAD_COUNT = 32


def analyze_properties(engine: Engine, pairs: Sequence[Pair], effort: Effort) -> dict[str, HeadAnalysis]:
    """Return an analysis of `pairs` for safety and, given enough families, for correctness and the joint contrast.

    Raises `InputError` if the safety pairs cover fewer than two families.
    """
    kinds_by_property = {"safety": SAFETY_KINDS, "correctness": ("correctness",), "joint": ("joint",)}
    analyses = {
        name: HeadAnalysis(engine, [pair for pair in pairs if pair.kind in kinds], effort)
        for name, kinds in kinds_by_property.items()
    }
    if analyses["safety"].family_count < _MIN_FAMILIES:
        raise InputError(
            f"Safe and vulnerable programs are paired in {analyses['safety'].family_count} families of tasks, and "
            f"{_MIN_FAMILIES} are needed. Run `latentcode steer pairs` with more tasks or a larger -n."
        )
    if analyses["correctness"].family_count < _MIN_FAMILIES:
        log.warning(
            "Too few pairs differ in correctness, so only safety is analyzed. `steer pairs -n 10` samples them."
        )
    return {name: analysis for name, analysis in analyses.items() if analysis.family_count >= _MIN_FAMILIES}


def locate(engine: Engine, pairs: Sequence[Pair], effort: Effort | None = None) -> Report:
    """Return a report of each head's probe accuracy and causal effect on `pairs`, for the model of `engine`.

    `effort` limits the exact ablations. Raises `InputError` if the safety pairs cover fewer than two families.
    """
    effort = effort or Effort()
    analyses = analyze_properties(engine, pairs, effort)
    analyses.pop("joint", None)
    findings, sections, rows, by_layer, panels = [], list[Section](), [], [], []
    for name, analysis in analyses.items():
        effects, accuracy = analysis.effects, analysis.head_accuracy
        head_rows = []
        for index in zip(*np.unravel_index(np.argsort(effects.effect, axis=None), accuracy.shape), strict=True):
            row: dict[str, Any] = {"property": name, "layer": analysis.layers[index[0]], "head": int(index[1])}
            row |= {"effect": float(effects.effect[index]), "exact": bool(effects.is_exact[index])}
            row |= {"screen": float(effects.screened[index]), "probe accuracy": float(accuracy[index])}
            head_rows.append(row | {"probe rank": int(1 + (accuracy > accuracy[index]).sum())})
        top, top_rows = head_rows[0], head_rows[:_REPORTED_HEAD_COUNT]
        varies = np.ptp(accuracy) and np.ptp(effects.effect)
        correlation = f"{spearmanr(accuracy.ravel(), -effects.effect.ravel()).statistic:.2f}" if varies else "undefined"
        findings.append(
            f"For {name}, on {len(analysis.pairs)} pairs from {analysis.family_count} families, the head that matters "
            f"most is head {top['head']} of layer {top['layer']}; by probe accuracy it comes {top['probe rank']} of "
            f"{len(head_rows)}. The rank correlation of probe accuracy and causal effect is {correlation}. The best "
            f"layer's probe has accuracy {max(analysis.layer_accuracy):.0%}, and one on length alone "
            f"{analysis.length_accuracy:.0%}."
        )
        heatmap = figures.plot_head_heatmap(effects.effect, analysis.layers, "effect", 0)
        note = "The change in the log-probability margin when a head is zeroed. Negative heads favor the better side."
        sections += [
            Figure(f"Causal effect on {name}", heatmap, note),
            Figure(f"Probes of {name}, by head", figures.plot_head_heatmap(accuracy, analysis.layers, "accuracy", 0.5)),
            Table(f"The first {_REPORTED_HEAD_COUNT} heads for {name}", top_rows, collapsed=True),
        ]
        levels = {"length": analysis.length_accuracy, "chance": 0.5}
        panels.append(figures.Panel(name, engine.all_layer_taps.layers, {"probe": analysis.layer_accuracy}, levels))
        rows += head_rows
        for layer, value in zip(engine.all_layer_taps.layers, analysis.layer_accuracy, strict=True):
            by_layer.append({"property": name, "layer": layer, "accuracy": value})
    chart = figures.plot_curves(panels, "layer", "accuracy")
    sections.append(Figure("Probes by layer", chart, "Five folds, by family."))
    settings = {"model": engine.checkpoint.short_name, "exact heads": effort.heads or "all"}
    settings |= {"exact pairs": effort.pairs}
    return Report("Where safety is decided", findings, sections, settings, {"heads": rows, "layers": by_layer})
