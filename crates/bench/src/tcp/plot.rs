//! An experiment's plot: a column of panels for each path, and a row for each figure.
//!
//! A bar is a median, and its whisker runs from the least round to the most. The viewer draws the
//! text, so no font is needed here.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::results::{Point, Shown, rounded};
use super::testbed::Stack;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const FONT: &str = "sans-serif";
const PANEL: (u32, u32) = (540, 250);
const HEADING: u32 = 64;

/// The share of a point's width that its bars fill.
const GROUP: f64 = 0.84;

/// The colours differ in lightness too, for colour-blind readers.
fn colour(stack: Stack) -> RGBColor {
    match stack {
        Stack::Kernel => RGBColor(150, 150, 150),
        Stack::Unix => RGBColor(240, 190, 90),
        Stack::Tasio => RGBColor(20, 110, 190),
    }
}

fn stacks_in(points: &[Point], name: &str) -> Vec<Stack> {
    let has_figure = |&stack: &Stack| points.iter().any(|point| point.figure(stack, name).is_some());
    Stack::ALL.into_iter().filter(has_figure).collect()
}

pub(crate) fn draw(title: &str, shown: &[Shown], points: &[Point], file: &std::path::Path) -> Result<()> {
    let paths = Vec::from_iter(points.chunk_by(|one, next| one.path == next.path));
    let size =
        ((PANEL.0 * u32::try_from(paths.len())?).max(620), HEADING + PANEL.1 * u32::try_from(shown.len())?);
    let page = SVGBackend::new(file, size).into_drawing_area();
    page.fill(&WHITE)?;
    let (heading, body) = page.split_vertically(HEADING);
    heading.draw(&Text::new(title, (16, 12), (FONT, 22)))?;
    for (stack, left) in stacks_in(points, shown[0].0).into_iter().zip((16..).step_by(130)) {
        heading.draw(&Rectangle::new([(left, 42), (left + 12, 54)], colour(stack).filled()))?;
        heading.draw(&Text::new(stack.title(), (left + 18, 43), (FONT, 16)))?;
    }
    for (index, area) in body.split_evenly((shown.len(), paths.len())).iter().enumerate() {
        panel(area, paths[index % paths.len()], shown[index / paths.len()])?;
    }
    Ok(page.present()?)
}

fn panel(area: &Area<'_>, points: &[Point], (name, title): Shown) -> Result<()> {
    let stacks = stacks_in(points, name);
    let spreads =
        points.iter().flat_map(|point| stacks.iter().filter_map(|&stack| point.figure(stack, name)));
    let top = spreads.map(|spread| spread.most).reduce(f64::max).filter(|&top| top > 0.0).unwrap_or(1.0);
    let mut chart = ChartBuilder::on(area)
        .caption(points[0].path.title(), (FONT, 17))
        .margin(8)
        .x_label_area_size(24)
        .y_label_area_size(66)
        .build_cartesian_2d(0.0..points.len() as f64, 0.0..top * 1.12)?;
    chart
        .configure_mesh()
        .x_labels(0)
        .y_labels(6)
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .y_label_formatter(&|&value| if value == 0.0 { "0".into() } else { rounded(value) })
        .y_desc(title)
        .label_style((FONT, 14))
        .draw()?;
    let centred = |size: u32, edge| TextStyle::from((FONT, size)).pos(Pos::new(HPos::Center, edge));
    let plot = chart.plotting_area();
    let width = GROUP / stacks.len() as f64;
    for (index, point) in points.iter().enumerate() {
        let (x, y) = chart.backend_coord(&(index as f64 + 0.5, 0.0));
        let (left, upper) = area.get_base_pixel();
        area.draw(&Text::new(point.label.as_str(), (x - left, y - upper + 8), centred(14, VPos::Top)))?;
        for (place, &stack) in stacks.iter().enumerate() {
            let Some(spread) = point.figure(stack, name) else { continue };
            let left = index as f64 + (1.0 - GROUP) / 2.0 + place as f64 * width;
            let middle = left + width / 2.0;
            plot.draw(&Rectangle::new([(left, 0.0), (left + width, spread.median)], colour(stack).filled()))?;
            plot.draw(&PathElement::new([(middle, spread.least), (middle, spread.most)], BLACK))?;
            let value = Text::new(rounded(spread.median), (0, -2), centred(10, VPos::Bottom));
            plot.draw(&(EmptyElement::at((middle, spread.most)) + value))?;
        }
    }
    Ok(())
}
