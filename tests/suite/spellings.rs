//! Whenever a router runs a handler, that route's limits were charged.

use std::cell::Cell;

use axum::http::Method;
use limiter_testkit::proptest_config;
use limiter_tower::{Gate, KeyPart, Limit, Route};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;

use crate::harness::{Framework, Layer, Rig, Site, Store, build};

const TABLES: u32 = 48;
const REQUESTS: usize = 24;
const DEPTH: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Segment {
    Literal(&'static str),
    Param,
    Rest,
}

#[derive(Debug, Clone)]
struct Pattern {
    method: Option<Method>,
    segments: Vec<Segment>,
    trailing_slash: bool,
}

impl Pattern {
    fn text(&self) -> String {
        let mut text = self.method.as_ref().map(|method| format!("{method} ")).unwrap_or_default();
        for (position, segment) in self.segments.iter().enumerate() {
            text += &match segment {
                Segment::Literal(word) => format!("/{word}"),
                Segment::Param => format!("/{{p{position}}}"),
                Segment::Rest => "/{*rest}".to_owned(),
            };
        }
        let slash = self.segments.last().is_none_or(|l| self.trailing_slash && *l != Segment::Rest);
        text + if slash { "/" } else { "" }
    }

    /// Whether axum or the gate would reject a table with both.
    fn clashes_with(&self, other: &Self) -> bool {
        match self.segments.iter().zip(&other.segments).find(|(own, theirs)| own != theirs) {
            Some((Segment::Param, Segment::Rest) | (Segment::Rest, Segment::Param)) => true,
            Some(_) => false,
            None => {
                let methods = self.method.as_ref().zip(other.method.as_ref());
                self.segments == other.segments && methods.is_none_or(|(own, theirs)| own == theirs)
            }
        }
    }
}

fn table() -> impl Strategy<Value = Vec<Pattern>> {
    use Segment::{Literal, Param, Rest};
    let segments = vec(select(&[Literal("a"), Literal("b"), Literal("c+d"), Param]), 0..DEPTH);
    let method = select(vec![None, Some(Method::GET), Some(Method::POST)]);
    let seldom = || prop::bool::weighted(0.25);
    let pattern = (method, segments, seldom(), seldom());
    let pattern = pattern.prop_map(|(method, mut segments, rest, trailing_slash)| {
        segments.extend(rest.then_some(Rest));
        Pattern { method, segments, trailing_slash }
    });
    vec(pattern, 1..8).prop_map(|patterns| {
        patterns.into_iter().fold(Vec::new(), |mut table, pattern| {
            if !table.iter().any(|known| pattern.clashes_with(known)) {
                table.push(pattern);
            }
            table
        })
    })
}

/// A way to write a path, aimed at one route of the table so that many reach a handler.
#[derive(Debug, Clone)]
struct Spelling {
    aim: Index,
    method: Method,
    pieces: Vec<Piece>,
    end: &'static str,
}

#[derive(Debug, Clone)]
struct Piece {
    slashes: &'static str,
    encoded: bool,
    /// What fills a parameter.
    value: &'static str,
}

impl Spelling {
    fn path(&self, table: &[Pattern]) -> String {
        let mut path = String::new();
        for (segment, piece) in self.aim.get(table).segments.iter().zip(&self.pieces) {
            path += piece.slashes;
            match segment {
                Segment::Literal(word) if piece.encoded => {
                    path.extend(word.bytes().map(|byte| format!("%{byte:02x}")));
                }
                Segment::Literal(word) => path += word,
                Segment::Param | Segment::Rest => path += piece.value,
            }
        }
        path += self.end;
        if path.is_empty() { "/".to_owned() } else { path }
    }
}

fn spelling() -> impl Strategy<Value = Spelling> {
    const VALUES: &[&str] =
        &["a", "b", "7", "", "%61", "%2561", "a%2Fb", "%2f", "a/b", "%ff", "%", ".", "..", "a;b"];
    let piece = (select(&["/", "/", "/", "/", "//"]), prop::bool::weighted(0.2), select(VALUES));
    let piece = piece.prop_map(|(slashes, encoded, value)| Piece { slashes, encoded, value });
    let method = select(vec![Method::GET, Method::HEAD, Method::POST]);
    (any::<Index>(), method, vec(piece, DEPTH), select(&["", "", "", "/", "//"]))
        .prop_map(|(aim, method, pieces, end)| Spelling { aim, method, pieces, end })
}

#[derive(Debug, Clone, Copy)]
enum Normaliser {
    Absent,
    Inside,
    Outside,
}

/// Gives each route a limit with one token per request, and `/spent/N`, which only that limit
/// guards, to find out whether the token is gone.
fn gate(patterns: &[String]) -> Gate {
    let once = Limit::token_bucket("1/day").key([KeyPart::Header("x-request".into())]);
    build(patterns.iter().enumerate().fold(Gate::builder(), |builder, (number, pattern)| {
        let name = format!("route{number}");
        builder
            .limit(&name, once.clone())
            .route(pattern, Route::new().limit(&name))
            .route(format!("/spent/{number}"), Route::new().exempt().limit(&name))
    }))
}

fn check(framework: Framework) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (rig, handled) = (Rig::new(framework, Store::Memory), Cell::new(0));
    let normaliser = select(&[Normaliser::Absent, Normaliser::Inside, Normaliser::Outside]);
    let cases = (table(), normaliser, vec(spelling(), REQUESTS));

    let outcome = TestRunner::new(proptest_config(TABLES)).run(&cases, |(table, place, sent)| {
        let patterns: Vec<_> = table.iter().map(Pattern::text).collect();
        let gate = gate(&patterns);
        let site = match place {
            Normaliser::Absent => Site::behind(&gate),
            Normaliser::Inside => Site::default().around([Layer::Gate(gate), Layer::Normalize]),
            Normaliser::Outside => Site::behind(&gate).around([Layer::Normalize]),
        };
        let server = rig.serve_site(site.routes(patterns.iter().map(String::as_str)));
        runtime.block_on(async {
            for (id, spelling) in sent.iter().enumerate() {
                let (id, path) = (id.to_string(), spelling.path(&table));
                let request = server.request(spelling.method.clone(), &path);
                let response = request.header("x-request", &id).await;
                let Some(endpoint) = response.header("x-endpoint") else { continue };
                handled.set(handled.get() + 1);
                let number = patterns.iter().position(|pattern| pattern == endpoint).unwrap();
                let again = server.get(&format!("/spent/{number}")).header("x-request", &id).await;
                let charged = again.status == 429 && again.body.contains(&format!("route{number}"));
                prop_assert!(charged, "{} {path} ran {endpoint} for free", spelling.method);
            }
            Ok(())
        })
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(handled.get() > TABLES as usize * REQUESTS / 5, "only {handled:?} reached a handler");
}

#[test]
fn a_handler_that_axum_runs_was_charged_for() {
    check(Framework::Axum);
}

#[test]
fn a_handler_that_actix_runs_was_charged_for() {
    check(Framework::Actix);
}
