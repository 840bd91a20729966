//! The samples, as a table and as a chart.

use crate::measures::HEADLINES;
use crate::{ALL, RUNTIMES, WITH_STOCK};

const TITLES: [&str; ALL] = ["this shim", "stock, runc", "stock, crun", "earlier", "floor"];

#[derive(Default)]
pub struct Table(Vec<(String, [Vec<f64>; ALL])>);

impl Table {
    pub fn add(&mut self, row: &str, column: usize, value: f64) {
        let index = self.0.iter().position(|(name, _)| name == row).unwrap_or_else(|| {
            self.0.push((row.to_owned(), Default::default()));
            self.0.len() - 1
        });
        let samples = &mut self.0[index].1[column];
        samples.insert(samples.partition_point(|other| *other < value), value);
    }

    pub fn markdown(&self) -> String {
        let ratio_titles = RUNTIMES[1..].iter().map(|name| format!(" to {name} |"));
        let mut text = format!(
            "| Median (99th percentile) | {} |{}\n|{}\n",
            TITLES.join(" | "),
            ratio_titles.collect::<String>(),
            "---|".repeat(2 * ALL)
        );
        for (name, columns) in &self.0 {
            let mut cells: Vec<_> = columns.iter().map(|samples| cell(samples)).collect();
            cells.extend(columns[1..].iter().map(|theirs| ratio(&columns[0], theirs)));
            text += &format!("| {name} | {} |\n", cells.join(" | "));
        }
        text
    }

    /// One group of bars for each headline, each to its own scale.
    pub fn chart(&self) -> String {
        let mut svg = String::from(
            "<svg xmlns='http://www.w3.org/2000/svg' width='640' height='400' font-family='sans-serif' font-size='13'>\n\
             <rect width='640' height='400' fill='white'/>\n",
        );
        let rows = self.0.iter().filter(|(name, _)| HEADLINES.contains(&&**name));
        for (group, (name, columns)) in rows.enumerate() {
            let top = 24 + 96 * group;
            let medians: Vec<_> =
                columns[..WITH_STOCK].iter().filter_map(|it| median(it)).collect();
            svg += &format!(
                "<text x='12' y='{top}' font-weight='bold'>{}</text>\n",
                name.replace('`', "")
            );
            for (index, median) in medians.iter().copied().enumerate() {
                let (y, width) = (
                    top + 8 + 21 * index,
                    460.0 * median / medians.iter().copied().fold(0.0, f64::max),
                );
                let (colour, line) = (if index == 0 { "#c4501b" } else { "#9aa3ad" }, y + 13);
                svg += &format!(
                    "<text x='12' y='{line}'>{}</text><rect x='104' y='{y}' width='{width:.0}' height='17' fill='{colour}'/>\
                     <text x='{:.0}' y='{line}'>{}</text>\n",
                    TITLES[index],
                    width + 110.0,
                    figure(median)
                );
            }
        }
        svg + "</svg>\n"
    }
}

fn cell(sorted: &[f64]) -> String {
    match median(sorted) {
        None => "-".to_owned(),
        Some(median) if sorted.len() < 40 => figure(median),
        Some(median) => format!("{} ({})", figure(median), figure(percentile(sorted, 99))),
    }
}

fn ratio(ours: &[f64], theirs: &[f64]) -> String {
    match (median(ours), median(theirs)) {
        (Some(ours), Some(theirs)) if theirs > 0.0 => format!("{:.2}", ours / theirs),
        _ => "-".to_owned(),
    }
}

fn median(sorted: &[f64]) -> Option<f64> {
    (!sorted.is_empty()).then(|| percentile(sorted, 50))
}

fn percentile(sorted: &[f64], rank: usize) -> f64 {
    sorted[(sorted.len() * rank).div_ceil(100) - 1]
}

fn figure(value: f64) -> String {
    // An empty sum is minus zero, and this makes it plain zero.
    let value = value + 0.0;
    let decimals = if value >= 100.0 || value == 0.0 {
        0
    } else if value >= 1.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}
