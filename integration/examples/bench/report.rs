//! The samples, as a table and as a chart.

use crate::measures::HEADLINES;

const TITLES: [&str; 3] = ["this shim", "stock, runc", "stock, crun"];

#[derive(Default)]
pub struct Table(Vec<(String, [Vec<f64>; 3])>);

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
        let mut text = format!(
            "| Median (99th percentile) | {} | to runc | to crun |\n|---|---|---|---|---|---|\n",
            TITLES.join(" | ")
        );
        for (name, columns) in &self.0 {
            let cell = |samples: &Vec<f64>| match samples.len() {
                ..40 => figure(percentile(samples, 50)),
                _ => format!(
                    "{} ({})",
                    figure(percentile(samples, 50)),
                    figure(percentile(samples, 99))
                ),
            };
            let [ours, runc, crun] = columns.each_ref().map(|samples| percentile(samples, 50));
            let ratio =
                |other: f64| if other == 0.0 { "-".into() } else { format!("{:.2}", ours / other) };
            text += &format!(
                "| {name} | {} | {} | {} |\n",
                columns.each_ref().map(cell).join(" | "),
                ratio(runc),
                ratio(crun)
            );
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
            let (top, medians) =
                (24 + 96 * group, columns.each_ref().map(|samples| percentile(samples, 50)));
            svg += &format!(
                "<text x='12' y='{top}' font-weight='bold'>{}</text>\n",
                name.replace('`', "")
            );
            for (index, median) in medians.into_iter().enumerate() {
                let (y, width) = (
                    top + 8 + 21 * index,
                    460.0 * median / medians.into_iter().fold(0.0, f64::max),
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

fn percentile(sorted: &[f64], rank: usize) -> f64 {
    sorted[(sorted.len() * rank).div_ceil(100) - 1]
}

fn figure(value: f64) -> String {
    // An empty sum is minus zero.
    let value = value.abs();
    let decimals = if value >= 100.0 || value == 0.0 {
        0
    } else if value >= 1.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}
