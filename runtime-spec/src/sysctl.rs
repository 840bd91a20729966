//! Sysctls. Only those that belong to a namespace are allowed: the rest would change the host.

use std::path::PathBuf;

use crate::error::{Result, invalid};
use crate::namespaces::Kind;

#[derive(Debug)]
pub struct Sysctl {
    pub key: String,
    /// Relative to the root of procfs.
    pub path: PathBuf,
    pub value: String,
    pub namespace: Kind,
}

impl Sysctl {
    pub(crate) fn new(key: String, value: String) -> Result<Self> {
        // The first separator decides: `net.ipv4.conf.eth0/1.x` is `net/ipv4/conf/eth0.1/x`.
        let parts: Vec<String> = match key.chars().find(|c| matches!(c, '.' | '/')) {
            Some('/') => key.split('/').map(str::to_owned).collect(),
            _ => key.split('.').map(|part| part.replace('/', ".")).collect(),
        };
        let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
        let refuse = |reason| invalid(format_args!("sysctl {key:?}"), reason);
        if parts.iter().any(|part| matches!(*part, "" | "." | "..")) {
            return Err(refuse("is not a valid name"));
        }
        let namespace = match parts[..] {
            ["kernel", "msgmax" | "msgmnb" | "msgmni" | "sem"]
            | ["kernel", "shmall" | "shmmax" | "shmmni" | "shm_rmid_forced"]
            | ["fs", "mqueue", _] => Kind::Ipc,
            ["kernel", "domainname"] => Kind::Uts,
            ["net", _, ..] => Kind::Network,
            ["user", _] => Kind::User,
            _ => return Err(refuse("is not in a separate kernel namespace")),
        };
        Ok(Self { path: ["sys"].iter().chain(&parts).collect(), key, value, namespace })
    }
}
