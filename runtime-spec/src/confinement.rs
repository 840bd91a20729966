//! The part of a plan that holds for every process in a container.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::json;
use crate::namespaces::Namespaces;
use crate::process::Process;
use crate::seccomp::Program;
use crate::tuning::MemoryPolicy;

/// All that an exec needs of the plan. It is usually a few kilobytes, so a shim can keep it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Confinement {
    pub namespaces: Namespaces,
    pub seccomp: Option<Program>,
    pub personality: Option<u32>,
    pub memory_policy: Option<MemoryPolicy>,
    /// Only a seccomp agent is told them, so without one they are left out.
    pub annotations: BTreeMap<String, String>,
    /// Without its arguments, environment and unknown capabilities, which no exec needs.
    pub(crate) init: Process,
}

impl Confinement {
    /// Plans a further process in this container, from the JSON of an OCI process.
    pub fn exec(&self, process: &[u8]) -> Result<Process> {
        let process = Process::new(json::parse(process)?)?.inheriting(&self.init);
        process.user.check_mapped(self.namespaces.id_maps.as_ref())?;
        Ok(process)
    }
}
