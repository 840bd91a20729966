//! The little networking that is the runtime's: loopback, and `linux.netDevices`.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use nix::unistd;

use crate::base::error::{Context, Result, Tolerate};
use crate::child::Helper;
use crate::sys::pidfd::Pidfd;

const LOOPBACK: u32 = 1;
const HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;

pub(super) fn raise_loopback() -> Result<()> {
    Route::open().and_then(|route| route.raise(LOOPBACK)).context("bring up the loopback interface")
}

/// Moves host interfaces into init's namespace, with their permanent global addresses.
pub(super) fn move_devices(devices: &[(String, String)], init: &Pidfd) -> Result<()> {
    for (host, inside) in devices {
        // A helper, because it ends up in the container's namespace itself.
        let mover = Helper::new(c"shim:netdev")
            .keep([init.as_fd()])
            .call(|| move_device(host, inside, init));
        mover?
            .answer_blocking::<()>(Duration::MAX)
            .context(format_args!("move network device {host:?}"))?;
    }
    Ok(())
}

fn move_device(host_name: &str, name: &str, init: &Pidfd) -> Result<()> {
    let (host, index) = (Route::open()?, if_nametoindex(host_name)?);
    let addresses = host.lasting_addresses(index)?;
    setns(init, CloneFlags::CLONE_NEWNET)?;
    let namespace = std::fs::File::open("/proc/self/ns/net")?;
    let request = [
        link_header(index, 0),
        attribute(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes()),
        attribute(libc::IFLA_IFNAME, &[name.as_bytes(), &[0]].concat()),
    ];
    // The name may be a pattern such as `net%d`, so the index is how the device is found again.
    let inside = Route::open()?;
    let before = inside.link_indexes()?;
    host.request(libc::RTM_NEWLINK, 0, &request.concat())?;
    let index = inside.link_indexes()?.into_iter().find(|index| !before.contains(index));
    let index = index.ok_or(Errno::ENODEV)?;
    for mut address in addresses {
        address[4..ADDRESS_HEADER].copy_from_slice(&index.to_ne_bytes());
        inside.request(libc::RTM_NEWADDR, libc::NLM_F_CREATE, &address).tolerate(Errno::EEXIST)?;
    }
    Ok(inside.raise(index)?)
}

/// A routing netlink socket. It stays in the namespace where it was opened.
struct Route(OwnedFd);

impl Route {
    fn open() -> nix::Result<Self> {
        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute);
        socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol).map(Self)
    }

    fn raise(&self, index: u32) -> nix::Result<()> {
        self.request(libc::RTM_NEWLINK, 0, &link_header(index, libc::IFF_UP as u32)).map(drop)
    }

    fn link_indexes(&self) -> nix::Result<Vec<u32>> {
        let links = self.request(libc::RTM_GETLINK, libc::NLM_F_DUMP, &link_header(0, 0))?;
        Ok(links.iter().filter_map(|link| word(link, 4)).collect())
    }

    /// Each as the body of a request to add it again.
    fn lasting_addresses(&self, index: u32) -> nix::Result<Vec<Vec<u8>>> {
        let all = self.request(libc::RTM_GETADDR, libc::NLM_F_DUMP, &[0; ADDRESS_HEADER])?;
        let lasting = all.iter().filter(|address| {
            word(address, 4) == Some(index)
                && u32::from(address[2]) & libc::IFA_F_PERMANENT != 0
                && address[3] == libc::RT_SCOPE_UNIVERSE
        });
        // The label is the interface's old name.
        let unlabelled = |address: &Vec<u8>| {
            let (header, attributes) = address.split_at(ADDRESS_HEADER);
            let kept = records(attributes, |bytes| half(bytes, 0).map(usize::from))
                .filter(|attribute| half(attribute, 2) != Some(libc::IFA_LABEL));
            [header].into_iter().chain(kept).flatten().copied().collect()
        };
        Ok(lasting.map(unlabelled).collect())
    }

    /// Returns the bodies of the replies.
    fn request(&self, kind: u16, flags: i32, body: &[u8]) -> nix::Result<Vec<Vec<u8>>> {
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let length = (HEADER + body.len()) as u32;
        let message =
            [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body];
        unistd::write(&self.0, &message.concat())?;
        let (mut replies, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
        loop {
            let length = socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            for reply in records(&buffer[..length], |bytes| word(bytes, 0).map(|n| n as usize)) {
                let body = reply.get(HEADER..).ok_or(Errno::EBADMSG)?;
                match (half(reply, 4).map(i32::from), word(body, 0).map(u32::cast_signed)) {
                    (Some(libc::NLMSG_ERROR | libc::NLMSG_DONE), Some(0)) => return Ok(replies),
                    (Some(libc::NLMSG_ERROR | libc::NLMSG_DONE), Some(error)) => {
                        return Err(Errno::from_raw(-error));
                    }
                    _ => replies.push(body.to_vec()),
                }
            }
        }
    }
}

/// `struct ifinfomsg`, setting `flags` and changing no others.
fn link_header(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Splits a run of messages or attributes, each of which starts with its length and is padded.
fn records(
    mut bytes: &[u8],
    length: impl Fn(&[u8]) -> Option<usize>,
) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let padded = length(bytes).filter(|length| *length >= 4)?.next_multiple_of(4);
        bytes.split_off(..padded.min(bytes.len()))
    })
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
}
