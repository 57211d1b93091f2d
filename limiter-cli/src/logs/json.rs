//! JSON lines, with the names that nginx, Caddy, Traefik, Envoy and common loggers give their fields.

use std::borrow::Cow;
use std::fmt;

use limiter_core::offline::LoggedRequest;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::common::{address, given, method_and_target, request_line};
use super::time::{Times, from_number};

#[derive(Clone, Copy)]
enum Field {
    Time,
    Peer,
    User,
    Method,
    Target,
    Query,
    Request,
    Status,
    Host,
    Referer,
    Agent,
    Forwarded,
}

impl Field {
    /// The field, and the rank of this name for it: of several, the highest holds.
    fn named(name: &str) -> Option<(Self, u8)> {
        let mut letters = [0; 24];
        let mut length = 0;
        for byte in name.bytes().filter(u8::is_ascii_alphanumeric) {
            *letters.get_mut(length)? = byte.to_ascii_lowercase();
            length += 1;
        }
        Some(match &letters[..length] {
            b"msec" | b"starttime" | b"startutc" => (Self::Time, 2),
            b"time" | b"timestamp" | b"ts" | b"timelocal" | b"timeiso8601" => (Self::Time, 1),
            b"remoteaddr" | b"remoteip" | b"clientaddr" | b"downstreamremoteaddress" => {
                (Self::Peer, 2)
            }
            b"clientip" | b"clienthost" | b"remoteaddress" | b"remotehost" | b"ip" | b"client" => {
                (Self::Peer, 1)
            }
            b"remoteuser" | b"user" | b"userid" | b"username" | b"clientusername" => {
                (Self::User, 1)
            }
            b"method" | b"requestmethod" | b"httpmethod" => (Self::Method, 1),
            b"requesturi" | b"requesturl" | b"url" => (Self::Target, 2),
            b"uri" | b"path" | b"requestpath" => (Self::Target, 1),
            b"args" | b"query" | b"querystring" => (Self::Query, 1),
            b"request" => (Self::Request, 1),
            b"downstreamstatus" => (Self::Status, 2),
            b"status" | b"statuscode" | b"responsecode" => (Self::Status, 1),
            b"host" | b"httphost" | b"requesthost" | b"authority" => (Self::Host, 1),
            b"referer" | b"referrer" | b"httpreferer" => (Self::Referer, 1),
            b"useragent" | b"httpuseragent" | b"requestuseragent" => (Self::Agent, 1),
            b"xforwardedfor" | b"httpxforwardedfor" => (Self::Forwarded, 1),
            _ => return None,
        })
    }
}

#[derive(Default)]
enum Scalar<'a> {
    #[default]
    Absent,
    Text(Cow<'a, str>),
    Number(f64),
}

/// By [`Field`], each with the rank of its name.
#[derive(Default)]
pub(super) struct Fields<'a>([(Scalar<'a>, u8); Field::Forwarded as usize + 1]);

impl<'a> Fields<'a> {
    pub(super) fn parse(line: &'a str) -> Option<Self> {
        let (mut fields, mut json) = (Self::default(), serde_json::Deserializer::from_str(line));
        Place { fields: &mut fields, field: None }.deserialize(&mut json).ok()?;
        if let (Some(path), Some(query)) = (fields.text(Field::Target), fields.text(Field::Query))
            && !path.contains('?')
        {
            fields.0[Field::Target as usize].0 =
                Scalar::Text(format!("{path}?{}", query.trim_start_matches('?')).into());
        }
        Some(fields)
    }

    fn text(&self, field: Field) -> Option<&str> {
        if let Scalar::Text(text) = &self.0[field as usize].0 { given(text) } else { None }
    }

    pub(super) fn request(&self, times: &mut Times) -> Option<LoggedRequest<'_>> {
        let time = match &self.0[Field::Time as usize].0 {
            Scalar::Number(number) => from_number(*number)?,
            _ => times.read(self.text(Field::Time)?)?,
        };
        let status = match &self.0[Field::Status as usize].0 {
            Scalar::Number(number) => *number as u16,
            _ => self.text(Field::Status).map_or(Some(200), |text| text.parse().ok())?,
        };
        let apart = || {
            method_and_target(self.text(Field::Method).unwrap_or("GET"), self.text(Field::Target)?)
        };
        let (method, target) = self.text(Field::Request).and_then(request_line).or_else(apart)?;
        let headers =
            [Field::Host, Field::Referer, Field::Agent, Field::Forwarded].map(|own| self.text(own));
        let (peer, user) = (address(self.text(Field::Peer)?)?, self.text(Field::User));
        Some(LoggedRequest { time, peer, user, method, target, status, headers })
    }
}

/// A value in a line. Objects are searched at any depth, and of a list the first item counts.
struct Place<'f, 'a> {
    fields: &'f mut Fields<'a>,
    field: Option<(Field, u8)>,
}

impl<'a> Place<'_, 'a> {
    /// A user's id is text, as it may have more digits than a double.
    fn set_number<E>(self, number: f64, exact: impl fmt::Display) -> Result<(), E> {
        match self.field {
            Some((Field::User, _)) => self.set(|| Scalar::Text(exact.to_string().into())),
            _ => self.set(|| Scalar::Number(number)),
        }
    }

    fn set<E>(self, value: impl FnOnce() -> Scalar<'a>) -> Result<(), E> {
        if let Some((field, rank)) =
            self.field.filter(|(field, rank)| *rank > self.fields.0[*field as usize].1)
        {
            self.fields.0[field as usize] = (value(), rank);
        }
        Ok(())
    }
}

impl<'a> DeserializeSeed<'a> for Place<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Visitor<'a> for Place<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(Name(name)) = map.next_key()? {
            map.next_value_seed(Place { fields: self.fields, field: Field::named(&name) })?;
        }
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut items: S) -> Result<(), S::Error> {
        if items.next_element_seed(self)?.is_some() {
            while items.next_element::<IgnoredAny>()?.is_some() {}
        }
        Ok(())
    }

    fn visit_borrowed_str<E: Error>(self, text: &'a str) -> Result<(), E> {
        self.set(|| Scalar::Text(text.into()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.set(|| Scalar::Text(text.to_owned().into()))
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.set_number(number, number)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.set_number(number as f64, number)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.set_number(number as f64, number)
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }
}
