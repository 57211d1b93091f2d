//! A limit's `when` and `unless`, tested against a request.
//!
//! A request can be ambiguous: it may repeat a value, send an empty one, or have no known address.
//! The limit then applies: `when` needs to hold for some reading of the request, and `unless` for all.

use std::borrow::Cow;
use std::fmt;

use super::address::Networks;
use super::keys::{Caller, cookie};
use super::request::RequestView;
use super::spelling::{self, HeaderSyntax};
use crate::config::{Attribute, Condition, Expected, Limit};
use crate::gate::routes::{RouteId, method_named};
use crate::values::error::{ConfigError, is_token, listing, require};

const MAX_ALTERNATIVES: usize = 64;
const MAX_TESTS: usize = 32;

/// Which requests a limit applies to.
pub(crate) struct Conditions {
    when: Vec<Vec<Test>>,
    unless: Vec<Vec<Test>>,
    /// The routes that name the limit, in order. Their parameters are preferred, as for a key.
    pub(crate) listed_by: Vec<RouteId>,
}

struct Test {
    /// A header's name is in lower case.
    attribute: Attribute,
    syntax: HeaderSyntax,
    wanted: Wanted,
    /// The test in words.
    text: String,
}

enum Wanted {
    Presence(bool),
    /// Sorted, each in its one spelling.
    Values(Vec<Box<[u8]>>),
    Networks(Networks),
}

/// Whether a test holds for the readings of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    Never,
    Sometimes,
    Always,
}

impl From<bool> for Holds {
    #[inline]
    fn from(holds: bool) -> Self {
        if holds { Self::Always } else { Self::Never }
    }
}

impl Conditions {
    /// `None` if the limit has no conditions.
    pub(crate) fn new(
        limit: &Limit,
        listed_by: impl FnOnce() -> Vec<RouteId>,
    ) -> Result<Option<Self>, ConfigError> {
        let compile = |field: &str, given: &Option<Vec<Condition>>| {
            let Some(given) = given else { return Ok(Vec::new()) };
            let count = "must list 1 to 64 conditions; for none, remove it";
            require((1..=MAX_ALTERNATIVES).contains(&given.len()), field, count)?;
            given.iter().map(|own| tests(own).map_err(|error| error.within(field))).collect()
        };
        let (when, unless) = (compile("when", &limit.when)?, compile("unless", &limit.unless)?);
        let has_any = !(when.is_empty() && unless.is_empty());
        Ok(has_any.then(|| Self { when, unless, listed_by: listed_by() }))
    }

    /// Whether the limit applies to the request.
    #[inline(never)]
    pub(crate) fn hold(&self, caller: &Caller<'_, impl RequestView>) -> bool {
        let holds = |test: &Test| test.holds(caller, &self.listed_by);
        let may_hold = |all: &Vec<Test>| all.iter().all(|test| holds(test) != Holds::Never);
        let must_hold = |all: &Vec<Test>| all.iter().all(|test| holds(test) == Holds::Always);
        (self.when.is_empty() || self.when.iter().any(may_hold))
            && !self.unless.iter().any(must_hold)
    }

    /// The field and the name of each route parameter that is tested.
    pub(crate) fn params(&self) -> impl Iterator<Item = (String, &str)> {
        self.fields().flat_map(|(field, alternatives)| {
            alternatives.iter().flatten().filter_map(move |test| match &test.attribute {
                Attribute::Param(name) => Some((format!("{field}.{}", test.attribute), &**name)),
                _ => None,
            })
        })
    }

    fn fields(&self) -> impl Iterator<Item = (&'static str, &Vec<Vec<Test>>)> {
        [("when", &self.when), ("unless", &self.unless)].into_iter()
    }
}

/// Each of `when` and `unless` comes after a semicolon.
impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = |tests: &Vec<Test>| {
            tests.iter().map(|test| &*test.text).collect::<Vec<_>>().join(" and ")
        };
        self.fields().filter(|(_, any)| !any.is_empty()).try_for_each(|(field, any)| {
            write!(f, "; {field} {}", any.iter().map(all).collect::<Vec<_>>().join(", or "))
        })
    }
}

fn tests(condition: &Condition) -> Result<Vec<Test>, ConfigError> {
    let count = r#"a condition must have 1 to 32 tests, such as { method = "GET" }"#;
    require((1..=MAX_TESTS).contains(&condition.tests.len()), "", count)?;
    let mut tests = Vec::<Test>::new();
    for (attribute, expected) in &condition.tests {
        let test = Test::new(attribute, expected).map_err(|error| error.within(attribute))?;
        let is_new = tests.iter().all(|known| known.attribute != test.attribute);
        require(is_new, &attribute.to_string(), "is tested twice; give one list of values")?;
        tests.push(test);
    }
    Ok(tests)
}

impl Test {
    fn new(given: &Attribute, expected: &Expected) -> Result<Self, ConfigError> {
        require(given.key().1 != Some(""), "", "needs a name, as in query.page")?;
        let (attribute, syntax) = match given {
            Attribute::Header(name) if name.eq_ignore_ascii_case("host") => {
                (Attribute::Host, HeaderSyntax::Exact)
            }
            Attribute::Header(name) => {
                require(is_token(name), "", "is not the name of a header; write one like x-tier")?;
                let name = name.to_ascii_lowercase();
                (Attribute::Header(name.clone()), HeaderSyntax::of(&name))
            }
            other => (other.clone(), HeaderSyntax::Exact),
        };
        let Expected::OneOf(values) = expected else {
            let always = r#"every request has one; name some, such as ["GET", "POST"]"#;
            require(attribute != Attribute::Method, "", always)?;
            let is_present = *expected == Expected::Present;
            let text = format!("{given} is {}", if is_present { "present" } else { "absent" });
            return Ok(Self { attribute, syntax, wanted: Wanted::Presence(is_present), text });
        };
        require(!values.is_empty(), "", "the list is empty; add a value, or write true or false")?;
        let wanted = if attribute == Attribute::Ip {
            Wanted::Networks(Networks::parse("", values)?)
        } else {
            let spell = |value: &String| spelling_of(&attribute, syntax, value.trim());
            let mut values = values.iter().map(spell).collect::<Result<Vec<_>, _>>()?;
            values.sort_unstable();
            Wanted::Values(values)
        };
        let text = match attribute {
            // These may be secrets, and the text is made for logs.
            Attribute::Header(_) | Attribute::Cookie(_) => format!("{given} has a listed value"),
            _ => format!("{given} is {}", listing(values, " | ")),
        };
        Ok(Self { attribute, syntax, wanted, text })
    }

    #[inline]
    fn holds(&self, caller: &Caller<'_, impl RequestView>, listed_by: &[RouteId]) -> Holds {
        let (request, mut so_far) = (caller.request, None);
        let mut add = |holds: Holds| {
            so_far =
                Some(if so_far.is_none_or(|so| so == holds) { holds } else { Holds::Sometimes });
        };
        match &self.attribute {
            Attribute::User => {
                caller.identity().inspect(|who| add(self.of_value(who.user().as_bytes())));
            }
            Attribute::Plan => {
                let plan = caller.identity().and_then(|who| who.plan());
                plan.inspect(|plan| add(self.of_word(plan.as_bytes())));
            }
            Attribute::Method => add(self.of_method(request)),
            Attribute::Ip => match (&self.wanted, caller.address()) {
                (Wanted::Networks(networks), Ok(address)) => add(networks.contains(address).into()),
                (Wanted::Networks(_), Err(_)) => add(Holds::Sometimes),
                (_, address) => add(self.of_presence(address.is_ok())),
            },
            Attribute::Host => {
                request.header_lines("host", &mut |line| add(self.of_host(line)));
                request.authority().inspect(|authority| add(self.of_host(authority.as_bytes())));
            }
            Attribute::Header(name) => {
                request.header_lines(name, &mut |line| add(self.of_header(line.trim_ascii())));
            }
            Attribute::Query(name) => {
                query_values(request.query().unwrap_or_default(), name, |text| {
                    add(self.of_value(spelling::value(text).as_bytes()));
                });
            }
            Attribute::Cookie(name) => request.header_lines("cookie", &mut |line| {
                let values = line.split(|byte| *byte == b';').filter_map(|pair| cookie(pair, name));
                values.for_each(|value| add(self.of_value(&value)));
            }),
            Attribute::Param(name) => {
                for text in caller.router.readings(caller.matches, name, listed_by, request.path())
                {
                    add(self.of_value(spelling::value(text).as_bytes()));
                }
            }
        }
        so_far.unwrap_or_else(|| self.of_presence(false))
    }

    #[inline]
    fn of_presence(&self, is_present: bool) -> Holds {
        matches!(self.wanted, Wanted::Presence(wanted) if wanted == is_present).into()
    }

    /// `value` is in its one spelling. A handler may take an empty one for present or for absent.
    #[inline]
    fn of_value(&self, value: &[u8]) -> Holds {
        match &self.wanted {
            Wanted::Values(values) => {
                values.binary_search_by(|own| (**own).cmp(value)).is_ok().into()
            }
            _ if value.is_empty() => Holds::Sometimes,
            _ => self.of_presence(true),
        }
    }

    /// Like [`Self::of_value`], in any letter case.
    #[inline]
    fn of_word(&self, word: &[u8]) -> Holds {
        let Wanted::Values(values) = &self.wanted else { return self.of_value(word) };
        values.iter().any(|own| own.eq_ignore_ascii_case(word)).into()
    }

    #[inline]
    fn of_method(&self, request: &impl RequestView) -> Holds {
        let method = request.method();
        let lists = |method: &str| self.of_word(method.as_bytes()) == Holds::Always;
        if lists(method) || (method.eq_ignore_ascii_case("HEAD") && lists("GET")) {
            // Only some servers take `get` for `GET`.
            let is_standard = !method.bytes().any(|byte| byte.is_ascii_lowercase());
            if is_standard { Holds::Always } else { Holds::Sometimes }
        } else if method == "CONNECT" && lists("GET") && !request.path().is_empty() {
            // Over HTTP/2 a WebSocket is a CONNECT with a path, where HTTP/1.1 has a GET.
            Holds::Sometimes
        } else {
            Holds::Never
        }
    }

    fn of_host(&self, line: &[u8]) -> Holds {
        // Handlers differ on which side of an `@` is the host.
        match str::from_utf8(line.trim_ascii()).ok().filter(|text| !text.contains('@')) {
            Some(text) => self.of_value(spelling::host_name(text).as_bytes()),
            None => Holds::Sometimes,
        }
    }

    #[inline]
    fn of_header(&self, line: &[u8]) -> Holds {
        let as_sent = self.of_value(line);
        let (Holds::Never, Wanted::Values(values)) = (as_sent, &self.wanted) else {
            return as_sent;
        };
        match self.syntax {
            HeaderSyntax::Exact => as_sent,
            HeaderSyntax::Tokens => {
                let tidy = line.iter().filter(|byte| !b" \t\"".contains(byte));
                let tidy = tidy.map(u8::to_ascii_lowercase);
                // A handler may read one item of the list, and ignore a parameter such as `charset`.
                let mut items = line.split(|byte| b",;".contains(byte)).map(<[u8]>::trim_ascii);
                if values.iter().any(|own| tidy.clone().eq(own.iter().copied())) {
                    Holds::Always
                } else if items.any(|item| self.of_word(item) == Holds::Always) {
                    Holds::Sometimes
                } else {
                    Holds::Never
                }
            }
            syntax => self.of_value(&syntax.tidy(line)),
        }
    }
}

/// The one spelling of a `value` in the configuration.
fn spelling_of(
    attribute: &Attribute,
    syntax: HeaderSyntax,
    value: &str,
) -> Result<Box<[u8]>, ConfigError> {
    let text = match attribute {
        Attribute::Header(_) => return Ok(syntax.tidy(value.as_bytes()).into()),
        Attribute::Method => method_named(value)?.into(),
        Attribute::Query(_) | Attribute::Param(_) => spelling::value(value.into()),
        Attribute::Host => {
            let host = spelling::host(value);
            let is_name = !host.is_empty() && !value.contains(['/', '*', '@', ' ']);
            let fix =
                "write a whole name such as api.example.com, with no scheme, port or wildcard";
            require(is_name && spelling::host_name(&host) == host, "", fix)?;
            host
        }
        _ => value.into(),
    };
    Ok(text.as_bytes().into())
}

/// Calls `visit` with each decoded value of the field `name`. Other fields are decoded only if their
/// names need it, as decoding takes most of the time.
#[inline]
fn query_values<'q>(query: &'q str, name: &str, mut visit: impl FnMut(Cow<'q, str>)) {
    let is_escape = |byte: u8| byte == b'%' || byte == b'+';
    let mut rest = query;
    while !rest.is_empty() {
        let end = rest.bytes().position(|byte| byte == b'&').unwrap_or(rest.len());
        let pair = &rest[..end];
        rest = rest.get(end + 1..).unwrap_or_default();
        let split = pair.bytes().position(|byte| byte == b'=' || is_escape(byte));
        let (key, value) = pair.split_at(split.unwrap_or(end));
        if !name.starts_with(key) {
            continue;
        }
        if value.bytes().any(is_escape) {
            let decoded = form_urlencoded::parse(pair.as_bytes());
            decoded.filter(|(key, _)| key == name).for_each(|(_, value)| visit(value));
        } else if key.len() == name.len() {
            visit(value.get(1..).unwrap_or_default().into());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_query_is_read_as_a_form_decoder_reads_it(
            query in "(a|b|ab|=|&|\\+|%|%61|%3D|%26|é){0,12}",
            name in "(a|b|=| |%){1,2}",
        ) {
            let mut found = Vec::new();
            query_values(&query, &name, |value| found.push(value));
            let all = form_urlencoded::parse(query.as_bytes());
            let expected: Vec<_> = all.filter(|(key, _)| *key == name).map(|pair| pair.1).collect();
            prop_assert_eq!(found, expected);
        }
    }
}
