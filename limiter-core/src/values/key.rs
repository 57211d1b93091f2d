//! What a bucket is kept for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Names a bucket: an address, text, an integer, a tuple of these, or `()` for one shared bucket.
///
/// Only a digest of the key is stored. `std::hash::Hash` is not used, because its output may
/// change between releases and keys in Redis must not.
///
/// ```
/// use limiter_core::{Key, KeyWriter};
///
/// struct Seat { tenant: String, number: u32 }
///
/// impl Key for Seat {
///     fn write(&self, out: &mut impl KeyWriter) {
///         (&self.tenant, self.number).write(out);
///     }
/// }
/// ```
pub trait Key {
    /// Writes the key's parts, in a fixed order.
    fn write(&self, out: &mut impl KeyWriter);
}

/// Takes the parts of a [`Key`]. Parts of different kinds, or split differently, never collide.
pub trait KeyWriter {
    /// Text or raw bytes.
    fn bytes(&mut self, bytes: &[u8]);
    /// An integer. Equal numbers are one key whatever their type.
    fn integer(&mut self, integer: i128);
    /// An address, with IPv4-mapped IPv6 already turned into IPv4.
    fn address(&mut self, address: IpAddr);
}

impl<K: Key + ?Sized> Key for &K {
    #[inline(always)]
    fn write(&self, out: &mut impl KeyWriter) {
        (**self).write(out);
    }
}

macro_rules! keys {
    ($($type:ty),+ => |$key:pat_param, $out:pat_param| $write:expr) => {$(
        impl Key for $type {
            #[inline]
            #[allow(clippy::useless_conversion, clippy::unnecessary_cast, reason = "for one type of several")]
            fn write(&self, $out: &mut impl KeyWriter) {
                let $key = self;
                $write
            }
        }
    )+};
}

keys!(() => |_, _| {});
keys!(str, String, Box<str>, std::sync::Arc<str> => |key, out| out.bytes(key.as_bytes()));
keys!([u8], Vec<u8> => |key, out| out.bytes(key));
keys!(IpAddr, Ipv4Addr, Ipv6Addr => |key, out| out.address(IpAddr::from(*key).to_canonical()));
keys!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize
    => |key, out| out.integer(*key as i128));

impl<const N: usize> Key for [u8; N] {
    #[inline]
    fn write(&self, out: &mut impl KeyWriter) {
        out.bytes(self);
    }
}

macro_rules! tuple_key {
    ($($part:ident $index:tt),+) => {
        impl<$($part: Key),+> Key for ($($part,)+) {
            #[inline(always)]
            fn write(&self, out: &mut impl KeyWriter) {
                $(self.$index.write(out);)+
            }
        }
    };
}

tuple_key!(A 0, B 1);
tuple_key!(A 0, B 1, C 2);
tuple_key!(A 0, B 1, C 2, D 3);
