//! The runtime options, in each of the encodings that containerd's clients use.

use std::path::PathBuf;

use containerd_shim_protos::shim::oci::Options as RuncOptions;
use protobuf::well_known_types::any::Any;
use protobuf::well_known_types::empty::Empty;
use protobuf::{Message, UnknownValueRef};
use toml::{Table, Value};

use crate::base::error::{Error, Kind, Result};
use crate::engine;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub engine: engine::Options,
    pub shim_cgroup: String,
    pub systemd_cgroup: bool,
    pub config_path: Option<PathBuf>,
}

const KEYS: &str =
    "BinaryName, ConfigPath, IoGid, IoUid, NoNewKeyring, NoPivotRoot, ShimCgroup, SystemdCgroup";

impl Options {
    pub fn decode(options: &Any) -> Result<Self> {
        let bytes = &options.value;
        match options.type_url.rsplit('/').next().unwrap_or_default() {
            "" if bytes.is_empty() => Ok(Self::default()),
            "containerd.runc.v1.Options" => Self::from_runc(RuncOptions::parse_from_bytes(bytes)?),
            // From `ctr` 1.x.
            "containerd.linux.runc.CreateOptions" => {
                let fields = Fields::parse(bytes)?;
                Self::from_runc(RuncOptions {
                    no_pivot_root: fields.number(1) != 0,
                    no_new_keyring: fields.number(8) != 0,
                    shim_cgroup: fields.text(9),
                    io_uid: fields.number(10) as u32,
                    io_gid: fields.number(11) as u32,
                    ..Default::default()
                })
            }
            // From CRI and Docker. Field 2 is `ConfigPath`, or else 3 is the whole options table.
            "runtimeoptions.v1.Options" | "cri.runtimeoptions.v1.Options" => {
                let fields = Fields::parse(bytes)?;
                let config_path = Some(fields.text(2).trim().into())
                    .filter(|path: &PathBuf| *path != PathBuf::new());
                if let Some(path) = config_path.as_ref().filter(|path| path.is_relative()) {
                    return Err(invalid(format_args!(
                        "ConfigPath {path:?} is not an absolute path"
                    )));
                }
                Ok(Self { config_path, ..Self::from_runc(parse_table(&fields.text(3))?)? })
            }
            other => Err(invalid(format_args!("the type {other:?} is not supported"))),
        }
    }

    fn from_runc(options: RuncOptions) -> Result<Self> {
        let RuncOptions {
            no_pivot_root,
            no_new_keyring,
            io_uid,
            io_gid,
            shim_cgroup,
            systemd_cgroup,
            ..
        } = options;
        // Whoever names another runtime wants its sandbox or its devices, and must not go without.
        if !matches!(options.binary_name.rsplit('/').next(), Some("" | "runc")) {
            let name = options.binary_name;
            return Err(invalid(format_args!(
                "BinaryName {name:?} is not supported: this shim runs no other runtime"
            )));
        }
        let engine = engine::Options { no_pivot_root, no_new_keyring, io_uid, io_gid };
        Ok(Self { engine, shim_cgroup, systemd_cgroup, config_path: None })
    }
}

/// Keys are matched as containerd matches them, whatever their letter case.
fn parse_table(text: &str) -> Result<RuncOptions> {
    let table: Table = text.parse().map_err(|error: toml::de::Error| invalid(error.message()))?;
    let mut options = RuncOptions::default();
    for (key, value) in table {
        let wrong = |kind| invalid(format_args!("{key} must be {kind}"));
        let switch = || value.as_bool().ok_or_else(|| wrong("true or false"));
        let text = || value.as_str().map(str::to_owned).ok_or_else(|| wrong("a string"));
        let id = || {
            Value::as_integer(&value)
                .and_then(|id| id.try_into().ok())
                .ok_or_else(|| wrong("an id"))
        };
        match key.replace('_', "").to_ascii_lowercase().as_str() {
            "nopivotroot" => options.no_pivot_root = switch()?,
            "nonewkeyring" => options.no_new_keyring = switch()?,
            "systemdcgroup" => options.systemd_cgroup = switch()?,
            "shimcgroup" => options.shim_cgroup = text()?,
            "binaryname" => options.binary_name = text()?,
            "iouid" => options.io_uid = id()?,
            "iogid" => options.io_gid = id()?,
            // These come along in a table copied from runc's. They place files that are never made.
            "root" | "criupath" | "criuimagepath" | "criuworkpath" | "typeurl" | "configpath" => {}
            _ => {
                return Err(invalid(format_args!(
                    "unknown option {key:?}; the options are {KEYS}"
                )));
            }
        }
    }
    Ok(options)
}

/// A message for which there is no generated type, read by field number.
struct Fields(Empty);

impl Fields {
    fn parse(bytes: &[u8]) -> Result<Self> {
        Ok(Self(Empty::parse_from_bytes(bytes)?))
    }

    fn number(&self, field: u32) -> u64 {
        match self.0.unknown_fields().get(field) {
            Some(UnknownValueRef::Varint(number)) => number,
            _ => 0,
        }
    }

    fn text(&self, field: u32) -> String {
        match self.0.unknown_fields().get(field) {
            Some(UnknownValueRef::LengthDelimited(bytes)) => {
                String::from_utf8_lossy(bytes).into_owned()
            }
            _ => String::new(),
        }
    }
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(Kind::Invalid, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(type_url: &str, value: &[u8]) -> Result<Options> {
        Options::decode(&Any { type_url: type_url.into(), value: value.into(), ..Any::default() })
    }

    fn table(text: &str) -> Result<Options> {
        decode("runtimeoptions.v1.Options", &[&[0x1a, text.len() as u8], text.as_bytes()].concat())
    }

    #[test]
    fn every_encoding_gives_the_same_options() {
        let engine =
            engine::Options { no_pivot_root: true, no_new_keyring: true, io_uid: 7, io_gid: 8 };
        let expected = Options { engine, shim_cgroup: "/s".into(), ..Options::default() };
        let runc = b"\x08\x01\x10\x01\x1a\x02/s\x20\x07\x28\x08\x32\x04runc";
        let ctr_1 = b"\x08\x01\x40\x01\x4a\x02/s\x50\x07\x58\x08";
        let toml = "NoPivotRoot = true\r\nno_new_keyring = true\nshimcgroup = '/s'\nIoUid = 7\nIoGid = 8\nRoot = ''";
        assert_eq!(decode("containerd.runc.v1.Options", runc).unwrap(), expected);
        assert_eq!(decode("containerd.linux.runc.CreateOptions", ctr_1).unwrap(), expected);
        assert_eq!(table(toml).unwrap(), expected);
        assert_eq!(decode("", b"").unwrap(), Options::default());
    }

    #[test]
    fn a_bad_option_is_named() {
        for (text, cause) in [
            ("BinaryName = '/usr/bin/runsc'", "BinaryName \"/usr/bin/runsc\" is not supported"),
            ("SystemdCgroups = true", "unknown option \"SystemdCgroups\"; the options are"),
            ("SystemdCgroup = 'yes'", "SystemdCgroup must be true or false"),
            ("IoUid = -1", "IoUid must be an id"),
        ] {
            let error = table(text).unwrap_err().to_string();
            assert!(error.starts_with(cause), "{error}");
        }
    }
}
