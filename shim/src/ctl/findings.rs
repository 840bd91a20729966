//! What `check` has found, each fault with its cure.

use serde::Serialize;

use super::{Report, table};
use crate::base::error::Result;

#[derive(Default, Serialize)]
pub(super) struct Findings {
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    subject: &'static str,
    status: Status,
    detail: String,
    cure: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Warning,
    Fault,
}

impl Findings {
    /// An error is a fault, with that cure. `describe` says what was found otherwise.
    pub fn judge<T>(
        &mut self,
        subject: &'static str,
        result: Result<T>,
        describe: impl FnOnce(&T) -> String,
        cure: &str,
    ) -> Option<T> {
        match &result {
            Ok(found) => self.pass(subject, describe(found)),
            Err(error) => self.add(Status::Fault, subject, error.to_string(), cure),
        }
        result.ok()
    }

    pub fn pass(&mut self, subject: &'static str, detail: String) {
        self.findings.push(Finding { subject, status: Status::Ok, detail, cure: None });
    }

    pub fn add(
        &mut self,
        status: Status,
        subject: &'static str,
        detail: impl Into<String>,
        cure: impl Into<String>,
    ) {
        self.findings.push(Finding {
            subject,
            status,
            detail: detail.into(),
            cure: Some(cure.into()),
        });
    }
}

impl Report for Findings {
    fn text(&self) -> String {
        let rows = self.findings.iter().flat_map(|Finding { subject, status, detail, cure }| {
            let first =
                [format!("{status:?}").to_lowercase(), (*subject).to_owned(), detail.clone()];
            [first].into_iter().chain(
                cure.iter().map(|cure| [String::new(), String::new(), format!("cure: {cure}")]),
            )
        });
        table::render(["STATUS", "SUBJECT", "FINDING"], rows)
    }

    fn needs_attention(&self) -> bool {
        self.findings.iter().any(|finding| finding.status == Status::Fault)
    }
}
