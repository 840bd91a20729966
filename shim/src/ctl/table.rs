//! Columns for people.

/// A cell may hold a pod author's text, so nothing in it reaches the terminal as a control.
pub(super) fn render<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let clean = |row: [String; N]| row.map(|cell| cell.replace(char::is_control, "?"));
    let rows: Vec<_> = [titles.map(str::to_owned)].into_iter().chain(rows.map(clean)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub(super) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

pub(super) fn size(bytes: u64) -> String {
    match bytes >> 10 {
        kibibytes @ ..10_240 => format!("{kibibytes}Ki"),
        kibibytes => format!("{}Mi", kibibytes >> 10),
    }
}

/// A digest is cut as `crictl` cuts it.
pub(super) fn short_id(id: &str) -> String {
    let is_digest = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    id.chars().take(if is_digest { 13 } else { usize::MAX }).collect()
}
