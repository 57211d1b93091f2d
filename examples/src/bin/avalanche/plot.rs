//! Database load over time, one panel for each scenario.

use std::path::Path;
use std::time::Duration;

use plotters::prelude::*;

use crate::Result;
use crate::report::Report;

const PANEL: (u32, u32) = (820, 210);
/// The points of a panel's longer line.
const STEPS: u32 = 40;
const UNPROTECTED: RGBColor = RGBColor(213, 94, 0);
const PROTECTED: RGBColor = RGBColor(0, 114, 178);
const FONT: &str = "sans-serif";

pub(crate) fn draw(path: &Path, reports: &[Report]) -> Result<()> {
    let scenarios: Vec<_> = reports.chunk_by(|a, b| a.scenario == b.scenario).collect();
    let page =
        SVGBackend::new(path, (PANEL.0, PANEL.1 * scenarios.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    for (panel, runs) in page.split_evenly((scenarios.len(), 1)).iter().zip(scenarios) {
        let longest = runs.iter().map(|run| run.took).max().unwrap_or_default();
        let lines: Vec<_> = runs.iter().map(|run| rates(run, longest / STEPS)).collect();
        let highest = lines.iter().flatten().map(|(_, rate)| *rate).fold(1.0, f64::max);
        let mut chart = ChartBuilder::on(panel)
            .caption(
                format!("{}: queries a second sent to the database", runs[0].scenario.name()),
                (FONT, 19),
            )
            .margin(10)
            .x_label_area_size(24)
            .y_label_area_size(55)
            // The room on the right is for the legend.
            .build_cartesian_2d(0.0..longest.as_secs_f64() * 1.45, 0.0..highest * 1.1)?;
        chart
            .configure_mesh()
            .disable_mesh()
            .label_style((FONT, 14))
            .y_labels(5)
            .x_label_formatter(&|seconds| format!("{seconds:.2} s"))
            .y_label_formatter(&|rate| format!("{rate:.0}"))
            .draw()?;
        for (run, line) in runs.iter().zip(lines) {
            let style = if run.protected { PROTECTED } else { UNPROTECTED }.stroke_width(2);
            chart
                .draw_series(LineSeries::new(line, style))?
                .label(format!("{}: {} in all", run.cache(), run.db_queries))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .label_font((FONT, 15))
            .draw()?;
    }
    Ok(page.present()?)
}

/// Seconds from the start, and the queries a second in the `step` that ends then.
fn rates(run: &Report, step: Duration) -> Vec<(f64, f64)> {
    let before = |time: Duration| run.arrivals.partition_point(|arrival| *arrival < time);
    let ends = (0..=STEPS).map(|index| step * index).take_while(|end| *end <= run.took);
    ends.map(|end| {
        (
            end.as_secs_f64(),
            (before(end) - before(end.saturating_sub(step))) as f64 / step.as_secs_f64(),
        )
    })
    .collect()
}
