"""Reads a run directory, and writes the HTML page and the charts into it."""

import base64
import hashlib
import time
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from agentenv.errors import UsageError
from agentenv.metrics import records
from agentenv.metrics.records import replace_file
from agentenv.report import charts, documents, fields, trajectories
from agentenv.report.clock import RunClock
from agentenv.report.episodes import EpisodeSummary
from agentenv.report.repeated_episodes import RepeatedEpisodeFilter
from agentenv.report.timeline import EventTimeline, LoadTimeline, LoggedValues, list_pruned_streams
from agentenv.utils.text import format_mib

_MAX_PAGE_BYTES = 4_800_000


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _compute_csp_hash(text: str) -> Markup:
    """Return the digest by which the Content-Security-Policy allows an inline script or style."""
    return Markup(_encode_base64(hashlib.sha256(text.encode()).digest()))


def _create_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("agentenv.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "line": fields.format_line,
        "decimal": fields.format_number,
        "percent": fields.format_percent,
        "date": fields.format_date,
        "duration": fields.format_duration,
        "mebibytes": format_mib,
        "base64": _encode_base64,
        "sha256": _compute_csp_hash,
        "verdict": trajectories.get_verdict,
    }
    return environment


def _read_asset(name: str) -> Markup:
    return Markup((resources.files("agentenv.report") / "templates" / name).read_text("utf-8"))


def _list_warnings(
    engine_directories: list[Path],
    episodes: EpisodeSummary,
    load: LoadTimeline,
    repeated_episode_count: int,
) -> list[str]:
    warnings = []
    if pruned_streams := list_pruned_streams(engine_directories):
        warnings.append(
            f"Old records were dropped because of the run directory's size or age limit "
            f"({', '.join(pruned_streams)}). The tables and charts cover the remaining records."
        )
    expected_count = load.totals["episodes"] - repeated_episode_count
    if expected_count > episodes.total_count:
        warnings.append(
            f"Of the {expected_count:,.0f} episodes that ran, "
            f"{episodes.total_count:,} are on record."
        )
    if abandoned_count := load.totals["abandoned"]:
        warnings.append(
            f"Episodes that a reset abandoned before their end, and that are in no rate or mean: "
            f"{abandoned_count:,.0f}."
        )
    if episodes.non_finite_count:
        warnings.append(
            f"Episodes whose reward is not finite, and is left out of the means: "
            f"{episodes.non_finite_count:,}."
        )
    return warnings


def _render_page(
    context: dict[str, Any], locations: list[trajectories.TrajectoryLocation]
) -> tuple[bytes, int]:
    """Return the page, and the number of trajectories that fit within its size limit."""
    environment = _create_jinja_environment()
    page_template = environment.get_template("page.html")
    episode_template = environment.get_template("episode.html")
    base_size = len(page_template.render(context, rendered_episodes=[]).encode())
    rendered_episodes = trajectories.render_within_budget(
        locations,
        _MAX_PAGE_BYTES - base_size,
        lambda episode, steps: episode_template.render(episode=episode, steps=steps),
    )
    page = page_template.render(context, rendered_episodes=[*map(Markup, rendered_episodes)])
    return page.encode(), len(rendered_episodes)


def _write_files(run_directory: Path) -> dict[str, Any]:
    descriptions = records.read_engine_descriptions(run_directory)
    clock = RunClock(descriptions)
    # Samples are read first, so that a live run's counters never exceed its episode records.
    load = LoadTimeline(clock)
    values = LoggedValues(clock)
    events = EventTimeline(clock)
    episode_filter = RepeatedEpisodeFilter(descriptions)
    episodes = EpisodeSummary(clock.read_stream("episodes", episode_filter.accept_record))
    charts_by_name = charts.render_charts(clock, episodes, values, load, events)
    locations, trajectory_count = trajectories.select_trajectories(run_directory)
    warnings = _list_warnings(list(descriptions), episodes, load, episode_filter.rejected_count)
    context = {
        "name": fields.format_line(run_directory.resolve().name),
        "now": time.time(),
        "style": _read_asset("page.css"),
        "script": _read_asset("viewer.js"),
        "descriptions": descriptions,
        "clock": clock,
        "warnings": warnings,
        "episodes": episodes,
        "load": load,
        "values": values,
        "events": events,
        "charts": charts_by_name,
        "max_environment_lines": charts.MAX_ENVIRONMENT_LINES,
        "max_value_charts": charts.MAX_VALUE_CHARTS,
        "evaluation": documents.read_evaluation_table(run_directory),
        "scenario_tables": documents.create_scenario_tables(descriptions),
        "trajectory_count": trajectory_count,
    }
    page, shown_trajectory_count = _render_page(context, locations)

    chart_paths = {name: run_directory / f"report-{name}.png" for name in charts.CHART_NAMES}
    for name, path in chart_paths.items():
        if name in charts_by_name:
            replace_file(path, charts_by_name[name].png)
        else:
            path.unlink(missing_ok=True)  # an earlier report may have had this chart
    page_path = run_directory / "report.html"
    replace_file(page_path, page)
    return {
        "page": str(page_path),
        "page_bytes": len(page),
        "charts": [str(chart_paths[name]) for name in charts_by_name],
        "episodes": episodes.total_count,
        "faults": episodes.fault_causes.total,
        "trajectories": trajectory_count,
        "trajectories_shown": shown_trajectory_count,
        "warnings": warnings,
    }


def write_report(run_directory: Path) -> dict[str, Any]:
    """Write `report.html` and the charts, and return the output of `agentenv report --json`."""
    try:
        return _write_files(run_directory)
    except OSError as error:
        raise UsageError(f"cannot create the report for {run_directory}: {error}") from None
