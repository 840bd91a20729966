//! As much of D-Bus as talking to systemd takes: method calls, and the signals that follow them.
//!
//! zbus cannot use systemd's private socket: it panics on the sender's name that systemd gives there.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zvariant::serialized::{Context, Data};
use zvariant::{DynamicType, NATIVE_ENDIAN, Type};

use crate::base::error::{Result, fail};

const ENDIAN: u8 = if cfg!(target_endian = "little") { b'l' } else { b'B' };
const MAX_BYTES: u64 = 1 << 20;
const METHOD_CALL: u8 = 1;
const RETURN: u8 = 2;
const ERROR: u8 = 3;
const SIGNAL: u8 = 4;

/// The codes of a header's fields.
const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const ERROR_NAME: u8 = 4;
const REPLY_TO: u8 = 5;
const DESTINATION: u8 = 6;
const SENDER: u8 = 7;
const SIGNATURE: u8 = 8;

#[derive(Clone, Copy)]
pub(super) struct Target {
    pub service: &'static str,
    pub object: &'static str,
    pub interface: &'static str,
}

pub(super) struct Connection {
    socket: BufReader<UnixStream>,
    serial: u32,
}

pub(super) struct Message {
    kind: u8,
    fields: Vec<(u8, Vec<u8>)>,
    body: Vec<u8>,
}

impl Connection {
    pub fn open(path: &str) -> Result<Self> {
        let (mut socket, mut answer) = (BufReader::new(UnixStream::connect(path)?), String::new());
        let uid: String =
            nix::unistd::geteuid().to_string().bytes().map(|it| format!("{it:x}")).collect();
        // All at once: systemd can miss a call that arrives in the same read as a later BEGIN.
        socket.get_mut().write_all(format!("\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n").as_bytes())?;
        socket.read_line(&mut answer)?;
        if !answer.starts_with("OK") {
            fail!("{path} answered {answer:?}");
        }
        Ok(Self { socket, serial: 0 })
    }

    /// `arguments` are a tuple. The reply may be an error: see [`Message::checked`].
    pub fn call(
        &mut self,
        to: Target,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> Result<Message> {
        let body = zvariant::to_bytes(Context::new_dbus(NATIVE_ENDIAN, 0), arguments)?;
        let (signature, mut fields) = (arguments.signature().to_string_no_parens(), Vec::new());
        let names = [
            (PATH, b'o', to.object),
            (DESTINATION, b's', to.service),
            (INTERFACE, b's', to.interface),
            (MEMBER, b's', method),
        ];
        for (code, kind, text) in names {
            fields.extend(
                [&[code, 1, kind, 0], &(text.len() as u32).to_ne_bytes(), text.as_bytes(), &[0]]
                    .concat(),
            );
            fields.resize(fields.len().next_multiple_of(8), 0);
        }
        fields.extend(
            [&[SIGNATURE, 1, b'g', 0, signature.len() as u8], signature.as_bytes(), &[0]].concat(),
        );

        self.serial += 1;
        let numbers = [body.len() as u32, self.serial, fields.len() as u32].map(u32::to_ne_bytes);
        fields.resize(fields.len().next_multiple_of(8), 0);
        self.socket.get_mut().write_all(
            &[&[ENDIAN, METHOD_CALL, 0, 1], numbers.as_flattened(), &fields, &body].concat(),
        )?;
        loop {
            let message = self.receive()?;
            if matches!(message.kind, RETURN | ERROR)
                && message.field(REPLY_TO) == self.serial.to_ne_bytes()
            {
                return Ok(message);
            }
        }
    }

    /// The next signal of that name from whoever sent `reply`. On a bus, anyone may send one.
    pub fn signal_after(&mut self, reply: &Message, name: &str) -> Result<Message> {
        loop {
            let it = self.receive()?;
            if it.kind == SIGNAL
                && it.field(MEMBER) == name.as_bytes()
                && it.field(SENDER) == reply.field(SENDER)
            {
                return Ok(it);
            }
        }
    }

    /// Passes over what systemd would not send, as a stranger on the bus may.
    fn receive(&mut self) -> Result<Message> {
        loop {
            let mut words = [[0; 4]; 4];
            self.socket.read_exact(words.as_flattened_mut())?;
            let number = if words[0][0] == b'l' { u32::from_le_bytes } else { u32::from_be_bytes };
            let fields_length = u64::from(number(words[3])).next_multiple_of(8);
            let mut rest = (&mut self.socket).take(fields_length + u64::from(number(words[1])));
            if words[0][0] != ENDIAN || rest.limit() > MAX_BYTES {
                io::copy(&mut rest, &mut io::sink())?;
                continue;
            }
            let mut fields = vec![0; rest.limit() as usize];
            rest.read_exact(&mut fields)?;
            let body = fields.split_off(fields_length as usize);
            if let Some(fields) = parse_fields(&fields) {
                return Ok(Message { kind: words[0][1], fields, body });
            }
        }
    }
}

fn parse_fields(mut bytes: &[u8]) -> Option<Vec<(u8, Vec<u8>)>> {
    let mut fields = Vec::new();
    while let Some(&[code, _, kind, _, a, b, c, d]) = bytes.first_chunk() {
        // Text ends in NUL.
        let (value, end) = match kind {
            b'u' => (4..8, 8),
            b'g' => (5..5 + usize::from(a), 6 + usize::from(a)),
            b's' | b'o' => {
                let end = 8 + u32::from_ne_bytes([a, b, c, d]) as usize;
                (8..end, end + 1)
            }
            _ => return None,
        };
        fields.push((code, bytes.get(value)?.to_vec()));
        bytes = bytes.get(end.next_multiple_of(8)..)?;
    }
    Some(fields)
}

impl Message {
    pub fn body<T: DeserializeOwned + Type>(&self) -> Result<T> {
        Ok(Data::new(&self.body, Context::new_dbus(NATIVE_ENDIAN, 0)).deserialize()?.0)
    }

    /// Whether it is the error whose name ends so.
    pub fn is(&self, error: &str) -> bool {
        self.field(ERROR_NAME).ends_with(error.as_bytes())
    }

    pub fn checked(self) -> Result<Self> {
        if self.kind == ERROR {
            let name = String::from_utf8_lossy(self.field(ERROR_NAME));
            fail!("{name}: {}", self.body::<String>().unwrap_or_default());
        }
        Ok(self)
    }

    fn field(&self, wanted: u8) -> &[u8] {
        self.fields.iter().find(|(code, _)| *code == wanted).map_or(&[], |(_, value)| value)
    }
}
