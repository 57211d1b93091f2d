//! How a key is shown to an operator, and named without its value.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::action::Who;
use crate::values::key::{Key, KeyWriter};
use crate::values::key_part::KeyPart;

/// A longer value is cut, so that the top keys take fixed memory.
const MAX_KEPT_BYTES: usize = 256;
const MASK: &str = "•••";

/// Stands for one key on every replica: 64 bits of a SHA-256. It is written as `@` and 16 hex digits.
///
/// The hash has no secret, so a value that can be guessed can be found from it, as it can from the name
/// of its bucket in Redis. The console's token would not do as a secret: changes store handles for up to
/// 30 days, and would match nothing after a new token. And anyone who saw the handle of a known key
/// could then try tokens offline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Handle(u64);

impl Handle {
    pub(crate) fn of(key: impl Key) -> Self {
        let mut writer = HandleWriter(Sha256::new());
        key.write(&mut writer);
        Self(writer.0.finalize().iter().take(8).fold(0, |bits, byte| bits << 8 | u64::from(*byte)))
    }
}

struct HandleWriter(Sha256);

impl KeyWriter for HandleWriter {
    fn bytes(&mut self, bytes: &[u8]) {
        self.0.update(b"b");
        self.0.update((bytes.len() as u64).to_be_bytes());
        self.0.update(bytes);
    }

    fn integer(&mut self, integer: i128) {
        self.bytes(integer.to_string().as_bytes());
    }

    fn address(&mut self, address: IpAddr) {
        self.0.update(b"a");
        self.0.update(match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        });
    }
}

impl FromStr for Handle {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.trim().strip_prefix('@').filter(|digits| digits.len() == 16);
        digits
            .and_then(|digits| u64::from_str_radix(digits, 16).ok())
            .map(Self)
            .ok_or("not a key's handle")
    }
}

impl TryFrom<String> for Handle {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Handle> for String {
    fn from(handle: Handle) -> Self {
        handle.to_string()
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "@{:016x}", self.0)
    }
}

/// A key that has outlived its request.
#[derive(Clone, Default)]
pub(crate) struct KeyCopy {
    values: Vec<Value>,
    /// Set if a value was cut: the handle of the whole key.
    cut: Option<Handle>,
}

#[derive(Clone)]
enum Value {
    Bytes(Box<[u8]>),
    Address(IpAddr),
}

impl KeyCopy {
    pub(crate) fn of(key: impl Key) -> Self {
        let mut copy = Self::default();
        key.write(&mut copy);
        copy
    }

    /// A copy of bounded size.
    pub(super) fn short(key: impl Key) -> Self {
        let mut copy = Self::of(&key);
        for value in &mut copy.values {
            if let Value::Bytes(bytes) = value
                && bytes.len() > MAX_KEPT_BYTES
            {
                *bytes = [&bytes[..MAX_KEPT_BYTES / 4], "…".as_bytes()].concat().into();
                copy.cut.get_or_insert_with(|| Handle::of(&key));
            }
        }
        copy
    }

    /// Whether it can be used as the key itself.
    pub(crate) fn is_whole(&self) -> bool {
        self.cut.is_none()
    }

    pub(crate) fn handle(&self) -> Handle {
        self.cut.unwrap_or_else(|| Handle::of(self))
    }

    /// Each value with the part that it came from. A body's field is named once for all its formats.
    fn by_part<'a>(
        &'a self,
        parts: &'a [KeyPart],
    ) -> impl Iterator<Item = (&'a KeyPart, &'a Value)> {
        let format = |part: &KeyPart| part.body_field().map(|(format, _)| format);
        let first = parts.iter().find_map(format);
        let counted = move |part: &&KeyPart| {
            **part != KeyPart::Global && format(part).is_none_or(|own| Some(own) == first)
        };
        parts.iter().filter(counted).zip(&self.values)
    }

    /// The key in words, for a limit whose key has `parts`. What a client may use as a secret is masked.
    pub(crate) fn label(&self, parts: &[KeyPart], ipv6_prefix: u8) -> String {
        let is_sure = !has_two_formats(parts);
        let word = |(part, value): (&KeyPart, &Value)| match (part, value) {
            (_, Value::Address(address)) => client(*address, ipv6_prefix).to_string(),
            (KeyPart::User | KeyPart::Route | KeyPart::Host, Value::Bytes(text)) if is_sure => {
                String::from_utf8_lossy(text).into_owned()
            }
            _ => format!("{part} {MASK}"),
        };
        match Vec::from_iter(self.by_part(parts).map(word)).join(" + ") {
            label if self.values.is_empty() => label + "everyone",
            label => label,
        }
    }

    /// Whom to block to stop this key, if it names a client.
    pub(crate) fn who(&self, parts: &[KeyPart], ipv6_prefix: u8) -> Option<Who> {
        self.by_part(parts).find_map(|pair| match pair {
            (_, Value::Address(address)) => Some(client(*address, ipv6_prefix)),
            (KeyPart::User, Value::Bytes(id)) if self.is_whole() && !has_two_formats(parts) => {
                // An id that would be read back as another, or not at all, is blocked by its handle.
                let who = Who::User(str::from_utf8(id).ok()?.to_owned());
                who.to_string().parse().ok().filter(|read| *read == who)
            }
            _ => None,
        })
    }
}

/// With fields in two formats, a value's place does not tell which part it came from.
fn has_two_formats(parts: &[KeyPart]) -> bool {
    parts.iter().any(|part| matches!(part, KeyPart::Json(_)))
        && parts.iter().any(|part| matches!(part, KeyPart::Form(_)))
}

/// An IPv6 client is a network.
fn client(address: IpAddr, ipv6_prefix: u8) -> Who {
    let network = IpNet::new(address, ipv6_prefix).ok().filter(|_| address.is_ipv6());
    Who::Network(network.unwrap_or(address.into()))
}

impl KeyWriter for KeyCopy {
    fn bytes(&mut self, bytes: &[u8]) {
        self.values.push(Value::Bytes(bytes.into()));
    }

    fn integer(&mut self, integer: i128) {
        self.bytes(integer.to_string().as_bytes());
    }

    fn address(&mut self, address: IpAddr) {
        self.values.push(Value::Address(address));
    }
}

impl Key for KeyCopy {
    fn write(&self, out: &mut impl KeyWriter) {
        for value in &self.values {
            match value {
                Value::Bytes(bytes) => out.bytes(bytes),
                Value::Address(address) => out.address(*address),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_named_only_if_the_name_reads_back_the_same() {
        let is_named = |id: &str| KeyCopy::of(id).who(&[KeyPart::User], 64).is_some();
        assert_eq!(["bob", "bob\u{a0}", "\u{a0}", ""].map(is_named), [true, false, false, false]);
    }
}
