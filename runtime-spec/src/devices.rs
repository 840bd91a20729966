//! The nodes in `/dev`, and the rules for which devices may be used.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;

use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType};

use crate::error::{Result, invalid};
use crate::paths;

#[derive(Debug)]
pub struct DeviceNode {
    pub path: PathBuf,
    /// `S_IFCHR`, `S_IFBLK` or `S_IFIFO`.
    pub file_type: u32,
    pub major: u32,
    pub minor: u32,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

const STANDARD_NODES: &[(&str, u32, u32)] = &[
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
];

/// Terminals, `/dev/ptmx`, and tun, which VPN clients expect to be able to make for themselves.
const ALSO_ALLOWED: &[(u32, Option<u32>)] = &[(136, None), (5, Some(2)), (10, Some(200))];

/// The standard nodes that the config does not replace, then the config's own.
pub(crate) fn nodes(listed: &[LinuxDevice]) -> Result<Vec<DeviceNode>> {
    let listed = listed.iter().map(DeviceNode::new).collect::<Result<Vec<_>>>()?;
    let replaced: HashSet<_> = listed.iter().map(|node| node.path.clone()).collect();
    let standard = STANDARD_NODES.iter().map(|&(path, major, minor)| DeviceNode {
        path: path.into(),
        file_type: libc::S_IFCHR,
        major,
        minor,
        mode: 0o666,
        uid: 0,
        gid: 0,
    });
    Ok(standard.filter(|node| !replaced.contains(&node.path)).chain(listed).collect())
}

impl DeviceNode {
    fn new(device: &LinuxDevice) -> Result<Self> {
        let refuse = |reason| invalid(format_args!("device {:?}", device.path()), reason);
        let path = paths::cleaned(device.path());
        if path.file_name().is_none() {
            return Err(refuse("the path must end in a name"));
        }
        let number = |value: i64, bits: u32| {
            let fitting = u32::try_from(value).ok().filter(|value| value >> bits == 0);
            fitting.ok_or_else(|| refuse("the device number is out of range"))
        };
        Ok(Self {
            path,
            file_type: match device.typ() {
                LinuxDeviceType::C | LinuxDeviceType::U => libc::S_IFCHR,
                LinuxDeviceType::B => libc::S_IFBLK,
                LinuxDeviceType::P => libc::S_IFIFO,
                LinuxDeviceType::A => return Err(refuse("type \"a\" is no kind of node")),
            },
            major: number(device.major(), 12)?,
            minor: number(device.minor(), 20)?,
            mode: device.file_mode().unwrap_or(0o666) & 0o7777,
            uid: device.uid().unwrap_or(0),
            gid: device.gid().unwrap_or(0),
        })
    }
}

/// For each kind of access, the last rule that matches and names it decides.
#[derive(Debug)]
pub struct DevicePolicy {
    pub allow_by_default: bool,
    pub rules: Vec<DeviceRule>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceRule {
    pub allow: bool,
    pub class: DeviceClass,
    /// `None` matches any.
    pub major: Option<u32>,
    pub minor: Option<u32>,
    /// [`MKNOD`], [`READ`] and [`WRITE`].
    pub access: u8,
}

/// Numbered as the kernel numbers them for a device program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceClass {
    Block = 1,
    Char = 2,
}

pub const MKNOD: u8 = 1;
pub const READ: u8 = 2;
pub const WRITE: u8 = 4;
const ACCESS_LETTERS: [(char, u8); 3] = [('r', READ), ('w', WRITE), ('m', MKNOD)];

/// More would risk the verifier's limit on branches.
const MAX_RULES: usize = 1000;

impl DevicePolicy {
    pub fn new(listed: &[LinuxDeviceCgroup]) -> Result<Self> {
        const FIELD: &str = "linux.resources.devices";
        let mut policy = Self { allow_by_default: false, rules: Vec::new() };
        for (index, rule) in listed.iter().enumerate() {
            let refuse = |reason| invalid(format_args!("{FIELD}[{index}]"), reason);
            let number = |value: Option<i64>| {
                let value = value.filter(|value| *value != -1).map(i32::try_from);
                let value = value.map(|value| value.ok().and_then(|v| u32::try_from(v).ok()));
                value.map(|value| value.ok_or_else(|| refuse("bad device number"))).transpose()
            };
            let (allow, kind) = (rule.allow(), rule.typ().unwrap_or(LinuxDeviceType::A));
            // To runc, "all" has no numbers, and Go writes 0 for none. Any other is kept where
            // dropping it would allow more.
            let (major, minor) = match (kind, number(rule.major())?, number(rule.minor())?) {
                (LinuxDeviceType::A, None | Some(0), None | Some(0)) => (None, None),
                (_, major, minor) => (major, minor),
            };
            let access = access_bits(rule.access().as_deref().unwrap_or_default())
                .ok_or_else(|| refuse("access must have r, w or m"))?;
            let is_everything = major.or(minor).is_none() && access == READ | WRITE | MKNOD;
            let classes: &[_] = match kind {
                LinuxDeviceType::A if !allow || is_everything => {
                    policy = Self { allow_by_default: allow, rules: Vec::new() };
                    continue;
                }
                LinuxDeviceType::A => &[DeviceClass::Block, DeviceClass::Char],
                LinuxDeviceType::B => &[DeviceClass::Block],
                LinuxDeviceType::C | LinuxDeviceType::U => &[DeviceClass::Char],
                LinuxDeviceType::P => return Err(refuse("a fifo is not a device")),
            };
            let rules =
                classes.iter().map(|&class| DeviceRule { allow, class, major, minor, access });
            policy.rules.extend(rules);
        }
        if policy.rules.len() > MAX_RULES {
            return Err(invalid(FIELD, format_args!("has more than {MAX_RULES} rules")));
        }
        policy.rules.extend(standard_rules());
        if policy.allow_by_default && policy.rules.iter().all(|rule| rule.allow) {
            policy.rules.clear();
        }
        Ok(policy)
    }

    pub fn allows_everything(&self) -> bool {
        self.allow_by_default && self.rules.is_empty()
    }

    /// The policy as cgroup v1 holds it: a list of exceptions to the default. That list cannot say
    /// "all of these but one", so such a denial is refused rather than dropped.
    pub fn exceptions(&self) -> Result<Vec<DeviceRule>> {
        let mut exceptions: Vec<DeviceRule> = Vec::new();
        for rule in &self.rules {
            if rule.allow != self.allow_by_default {
                match exceptions.iter_mut().find(|e| e.contains(rule) && rule.contains(e)) {
                    Some(same) => same.access |= rule.access,
                    None => exceptions.push(*rule),
                }
                continue;
            }
            for earlier in &mut exceptions {
                if rule.contains(earlier) {
                    earlier.access &= !rule.access;
                } else if !rule.allow && earlier.overlaps(rule) {
                    let reason = format_args!("cgroup v1 cannot deny {rule} within {earlier}");
                    return Err(invalid("linux.resources.devices", reason));
                }
            }
            exceptions.retain(|exception| exception.access != 0);
        }
        Ok(exceptions)
    }
}

impl DeviceRule {
    fn contains(&self, other: &Self) -> bool {
        let within = |outer: Option<u32>, inner| outer.is_none() || outer == inner;
        self.class == other.class
            && within(self.major, other.major)
            && within(self.minor, other.minor)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: Option<u32>, b: Option<u32>| a.zip(b).is_none_or(|(a, b)| a == b);
        self.class == other.class
            && meet(self.major, other.major)
            && meet(self.minor, other.minor)
            && self.access & other.access != 0
    }

    pub fn access_letters(&self) -> String {
        let granted = ACCESS_LETTERS.iter().filter(|(_, bit)| self.access & bit != 0);
        granted.map(|(letter, _)| letter).collect()
    }
}

/// The form that cgroup v1 takes, such as `c 136:* rwm`.
impl fmt::Display for DeviceRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = |value: Option<u32>| value.map_or("*".to_owned(), |value| value.to_string());
        let class = if self.class == DeviceClass::Block { 'b' } else { 'c' };
        write!(f, "{class} {}:{} {}", number(self.major), number(self.minor), self.access_letters())
    }
}

/// As under runc, other letters mean nothing.
fn access_bits(letters: &str) -> Option<u8> {
    let named = ACCESS_LETTERS.iter().filter(|(letter, _)| letters.contains(*letter));
    Some(named.map(|(_, bit)| bit).sum()).filter(|bits| *bits != 0)
}

/// What every container gets after its own rules: making any node, and using the harmless ones.
fn standard_rules() -> impl Iterator<Item = DeviceRule> {
    let allow =
        |class, major, minor, access| DeviceRule { allow: true, class, major, minor, access };
    let mknod =
        [DeviceClass::Char, DeviceClass::Block].map(|class| allow(class, None, None, MKNOD));
    let nodes = STANDARD_NODES.iter().map(|&(_, major, minor)| (major, Some(minor)));
    let usable = nodes.chain(ALSO_ALLOWED.iter().copied());
    mknod.into_iter().chain(usable.map(move |(major, minor)| {
        allow(DeviceClass::Char, Some(major), minor, READ | WRITE | MKNOD)
    }))
}
