//! The sweep as a picture: goodput and p99 against load, with and without the gate.

use std::error::Error;

use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::element::DashedPathElement;
use plotters::prelude::*;

use super::figures::Figures;
use super::load::PATIENCE;
use super::setup::{Contender, Framework};

const SIZE: (u32, u32) = (820, 340);
const LEGEND_HEIGHT: u32 = 34;
const UNPROTECTED: RGBColor = RGBColor(213, 94, 0);
const PROTECTED: RGBColor = RGBColor(0, 114, 178);
const FONT: &str = "sans-serif";
const LINES: [(Framework, Contender); 4] = [
    (Framework::Axum, Contender::Unprotected),
    (Framework::Actix, Contender::Unprotected),
    (Framework::Axum, Contender::Ours),
    (Framework::Actix, Contender::Ours),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(super) struct Point {
    pub(super) framework: Framework,
    pub(super) contender: Contender,
    pub(super) load: f64,
    pub(super) figures: Figures,
}

/// Returns the SVG. Each line's `points` come in order of load.
pub(super) fn draw(points: &[Point]) -> Result<String, Box<dyn Error>> {
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        // An opaque background keeps the text legible on a dark page.
        page.fill(&WHITE)?;
        let (panels, legend) = page.split_vertically(SIZE.1 - LEGEND_HEIGHT);
        let (left, right) = panels.split_horizontally(SIZE.0 / 2);
        let goodput = |figures: &Figures| figures.goodput * 100.0;
        draw_panel(&left, "Answered within 1 s, % of capacity", 0.0..110.0, points, goodput)?;
        // Where nothing is answered, every client waits until it leaves.
        let p99 = |figures: &Figures| figures.all.p99.unwrap_or(PATIENCE).as_secs_f64() * 1000.0;
        let range = (1.0..1500.0).log_scale();
        draw_panel(&right, "p99 in ms (clients leave at 1000)", range, points, p99)?;
        draw_legend(&legend)?;
        page.present()?;
    }
    Ok(svg)
}

fn draw_panel(
    area: &Area,
    title: &str,
    range: impl AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    points: &[Point],
    value: impl Fn(&Figures) -> f64,
) -> Result<(), Box<dyn Error>> {
    let heaviest = points.iter().map(|point| point.load).fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 19))
        .margin(12)
        .x_label_area_size(42)
        .y_label_area_size(42)
        .build_cartesian_2d(0.0..heaviest * 1.03, range)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .y_labels(6)
        .x_desc("Load, as a multiple of capacity")
        .x_label_formatter(&|load| format!("{load:.0}×"))
        .y_label_formatter(&|value| format!("{value:.0}"))
        .draw()?;
    for (framework, contender) in LINES {
        let line: Vec<_> = (points.iter())
            .filter(|point| (point.framework, point.contender) == (framework, contender))
            .map(|point| (point.load, value(&point.figures)))
            .map(|point| chart.backend_coord(&point))
            .collect();
        draw_line(area, framework, contender, &line)?;
    }
    Ok(())
}

fn draw_legend(area: &Area) -> Result<(), Box<dyn Error>> {
    for (cell, (framework, contender)) in area.split_evenly((1, LINES.len())).iter().zip(LINES) {
        let (x, y) = cell.get_base_pixel();
        draw_line(cell, framework, contender, &[(x + 20, y + 12), (x + 56, y + 12)])?;
        let gate = if contender == Contender::Ours { "with" } else { "without" };
        cell.draw(&Text::new(format!("{framework} {gate} the gate"), (66, 6), (FONT, 15)))?;
    }
    Ok(())
}

/// Draws through `pixels` of the page. The colour tells the contender, and actix is dashed.
fn draw_line(
    area: &Area,
    framework: Framework,
    contender: Contender,
    pixels: &[(i32, i32)],
) -> Result<(), Box<dyn Error>> {
    let (left, top) = area.get_base_pixel();
    let line: Vec<_> = pixels.iter().map(|(x, y)| (x - left, y - top)).collect();
    let colour = if contender == Contender::Ours { PROTECTED } else { UNPROTECTED };
    line.iter().try_for_each(|point| area.draw(&Circle::new(*point, 3, colour.filled())))?;
    let style = colour.stroke_width(2);
    match framework {
        Framework::Axum => area.draw(&PathElement::new(line, style))?,
        Framework::Actix => area.draw(&DashedPathElement::new(line, 6, 5, style))?,
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_point_is_drawn_in_both_panels_even_without_answers() {
        let point = |(framework, contender), load| Point {
            framework,
            contender,
            load,
            figures: Figures::default(),
        };
        let points = LINES.map(|line| [0.5, 2.0, 10.0].map(|load| point(line, load)));
        let svg = draw(points.as_flattened()).unwrap();
        let in_legend = 2 * LINES.len();
        assert_eq!(svg.matches("<circle").count(), 2 * points.as_flattened().len() + in_legend);
        assert!(svg.contains("actix without the gate"));
    }
}
