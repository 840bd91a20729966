use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Error>;

/// Why a document cannot become a plan. Fields are named as the JSON spells them.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("larger than the limit of {} MiB", crate::MAX_JSON_BYTES >> 20)]
    TooLarge,
    #[error("not valid JSON: {0}")]
    Syntax(serde_json::Error),
    #[error("{field}: {reason}")]
    Invalid { field: String, reason: String },
    #[error("{0} is not supported")]
    Unsupported(String),
}

pub(crate) fn invalid(field: impl Display, reason: impl Display) -> Error {
    Error::Invalid { field: field.to_string(), reason: reason.to_string() }
}

pub(crate) fn unsupported(what: impl Display) -> Error {
    Error::Unsupported(what.to_string())
}

/// Finds `name` in a table of the names that `field` accepts.
pub(crate) fn look_up<T: Copy>(field: &str, table: &[(&str, T)], name: &str) -> Result<T> {
    let found = table.iter().find(|(known, _)| *known == name);
    found.map(|(_, value)| *value).ok_or_else(|| unsupported(format_args!("{field} {name:?}")))
}

/// The union of the bits that a table gives `names`.
pub(crate) fn look_up_flags(field: &str, table: &[(&str, u32)], names: &[String]) -> Result<u32> {
    names.iter().try_fold(0, |flags, name| Ok(flags | look_up(field, table, name)?))
}
