//! A column for each load: the segments a second above, and the cores in use below.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::loads::{Sample, Trace};

const FONT: &str = "sans-serif";
const OFFERED: RGBColor = RGBColor(170, 170, 170);
const CARRIED: RGBColor = RGBColor(20, 110, 190);

pub(super) fn draw(title: &str, runs: &[Trace], cores: u8, file: &Path) -> Result<()> {
    let page = SVGBackend::new(file, (1320, 500)).into_drawing_area();
    page.fill(&WHITE)?;
    let panels = page.titled(title, (FONT, 22))?.split_evenly((2, runs.len()));
    let samples = || runs.iter().flat_map(|run| &run.samples);
    let end = samples().map(|sample| sample.time.as_secs_f64()).fold(0.0, f64::max);
    let top = samples().map(|sample| sample.offered.max(sample.carried)).fold(1.0, f64::max) / 1e6;
    for (index, panel) in panels.iter().enumerate() {
        let run = &runs[index % runs.len()];
        let is_rate = index < runs.len();
        let (caption, unit, top) = if is_rate {
            (run.load.title(), "Million segments/s", top * 1.05)
        } else {
            ("", "Cores", f64::from(cores) + 0.5)
        };
        let mut chart = ChartBuilder::on(panel)
            .caption(caption, (FONT, 17))
            .margin(8)
            .margin_right(20)
            .x_label_area_size(34)
            .y_label_area_size(50)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        chart
            .configure_mesh()
            .x_labels(6)
            .y_labels(if is_rate { 5 } else { usize::from(cores.min(8)) + 1 })
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .x_desc(if is_rate { "Grey is offered, and blue carried" } else { "Seconds" })
            .y_desc(unit)
            .x_label_formatter(&f64::to_string)
            .y_label_formatter(&|value| ((value * 100.0).round() / 100.0).to_string())
            .label_style((FONT, 14))
            .draw()?;
        let line = |figure: fn(&Sample) -> f64, style: ShapeStyle| {
            let points = run.samples.iter().map(|it| (it.time.as_secs_f64(), figure(it)));
            PathElement::new(Vec::from_iter(points), style)
        };
        let lines = if is_rate {
            vec![
                line(|it| it.offered / 1e6, OFFERED.stroke_width(5)),
                line(|it| it.carried / 1e6, CARRIED.stroke_width(1)),
            ]
        } else {
            vec![line(|it| it.cores.into(), CARRIED.stroke_width(2))]
        };
        chart.draw_series(lines)?;
    }
    Ok(page.present()?)
}
